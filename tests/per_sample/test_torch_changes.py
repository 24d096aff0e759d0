"""If torch renames what the tape reads, results are right by a slower path, or it raises."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import hooks
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep import _torch
from backsweep._torch import _nodes
from backsweep.per_sample import _graph, _losses, _planner
from backsweep.per_sample import _tape as tape_module
from backsweep.per_sample.coupling import _check, _provenance
from backsweep.per_sample.jacobian import _pullback
from backsweep.per_sample.rules import _aten
from tests.models.coupled import COUPLED
from tests.models.fast import FAST
from tests.models.parts import build, parts, per_row
from tests.per_sample.quantities import check_clipping

pytestmark = pytest.mark.filterwarnings("ignore:backsweep is", "ignore:There is a performance drop")

MODELS = "language_model_with_tied_weights", "convolutions", "normalisations", "list_of_losses"


@pytest.fixture
def patch(monkeypatch):
    _torch.fault.cache_clear()
    yield monkeypatch
    _torch.fault.cache_clear()


@pytest.fixture(params=["nodes", "saved attributes"])
def renamed(request, patch):
    def missing(node, name):
        raise AttributeError(f"_saved_{name}")

    patch.setattr(_check, "uses_batch_statistics", lambda node: False)
    if request.param == "nodes":
        for module in _graph, _losses, _planner, _provenance, _pullback, _aten, tape_module:
            patch.setattr(module, "kind_of", lambda node: "Other")
    else:
        for module in _torch, _aten:
            patch.setattr(module, "saved", missing)
        patch.setattr(_nodes, "_saved_constants", lambda node: [])


@pytest.mark.parametrize("case", MODELS)
def test_values_stay_right(case, renamed, device):
    check_clipping(*build(FAST[case], device))


@pytest.mark.parametrize("case", [c for c in COUPLED if "1d" in c or not c.startswith("batch")])
def test_coupled_samples_are_still_refused(case, renamed, device):
    model, forward = build(COUPLED[case], device)
    with bs.record(model) as tape:
        losses = forward()
    with pytest.raises(ValueError, match="samples are coupled"):
        tape.clipped_sum(losses, 1.0)


def test_a_reentrant_checkpoint_is_still_refused(renamed):
    model = parts(hidden=nn.Linear(3, 3), head=nn.Linear(3, 1))
    with bs.record(model) as tape:
        x = torch.randn(4, 3, requires_grad=True)
        losses = per_row(model.head(checkpoint(model.hidden, x, use_reentrant=True)))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        tape.norms(losses)


def test_a_renamed_sync_batch_norm_is_still_refused(patch):
    class Renamed(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x.clone())

    patch.setattr(nn.modules.batchnorm, "sync_batch_norm", Renamed)
    model = nn.Linear(3, 3)
    with bs.record(model) as tape:
        losses = per_row(Renamed.apply(model(torch.randn(4, 3))))
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        tape.norms(losses)


def test_modes_are_left_alone_if_torch_hides_them(patch):
    patch.setattr(torch.overrides, "_get_current_function_mode", lambda: None)
    assert _torch.innermost_mode() is None
    check_clipping(*build(FAST[MODELS[0]], torch.device("cpu")))


def test_batch_norm_that_takes_another_way_is_refused(patch):
    def elsewhere(x, mean, variance, weight, bias, *options):
        return (x - x.mean(0)) / x.std(0)

    patch.setattr(F, "batch_norm", elsewhere)
    model, forward = build(COUPLED["batch norm, 1d, frozen"], torch.device("cpu"))
    with bs.record(model) as tape:
        losses = forward()
    with pytest.raises(RuntimeError, match="cannot see batch norm"):
        tape.clipped_sum(losses, 1.0)


def test_hooks_are_obeyed_if_torch_does_not_count_them(patch):
    patch.setattr(_nodes, "RemovableHandle", type("Uncounted", (), {}))
    model = nn.Linear(5, 3, bias=False)
    with bs.record(model) as tape:
        weight = model.weight.t()
        weight.register_hook(torch.zeros_like)
        losses = per_row(torch.randn(6, 5) @ weight)
    assert not tape.norms(losses).any()


def test_what_nodes_show_today():
    weight, indices = nn.Parameter(torch.ones(3, 2)), torch.tensor([2, 0])
    node, count = weight[indices].grad_fn, _torch.hook_count()
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert _torch.innermost_mode() is mode
        with _torch.without_innermost_mode():
            assert _torch.innermost_mode() is None
    assert count == hooks.RemovableHandle.next_id
    assert [each.tolist() for each in _torch.saved_constants(node)] == [[2, 0]]
    assert not _torch.has_edge_hooks(node, 0)
    assert _torch.views_parameter(weight.t())
    assert not _torch.views_parameter(weight * 2)
    norm = nn.BatchNorm1d(2)
    assert _torch.uses_batch_statistics(norm(weight).grad_fn)
    assert not _torch.uses_batch_statistics(norm.eval()(weight).grad_fn)
