"""The vendor route, on cuDNN or its stand-in. The mode table covers torch's CPU layers."""

import copy
import gc
import weakref

import pytest
import torch
from torch import func
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from tests.cudnn import stand_in_for_cudnn
from tests.modes import MODES
from tests.oracle import (
    CELLS,
    as_hx,
    assert_matches,
    flatten,
    gradients,
    loop,
    make_layer,
    random_state,
    sequence,
)
from tests.problems import Problem, compare, make_problem


@pytest.fixture(autouse=True)
def cudnn(device, monkeypatch):
    if device.type != "cpu":
        yield
    else:
        with stand_in_for_cudnn(monkeypatch):
            yield


@pytest.fixture
def vendor():
    with bs.backend("vendor"):
        yield


def cudnn_nodes(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return [node for node in seen if "CudnnRnn" in node.name()]


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize(("cell", "setting"), [("gru", "plain"), ("projected", "stack")])
@pytest.mark.parametrize("mode", MODES)
def test_mode(mode, cell, setting, device):
    compare(mode, make_problem(cell, setting, device))


@pytest.mark.usefixtures("vendor")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("mode", ["vmap_autograd_grad", "is_grads_batched", "double_backward"])
def test_cudnn_alone_lacks_these_modes(mode, monkeypatch, device):
    monkeypatch.setattr(
        "backsweep.nn._dispatch._vendor.with_all_derivatives", lambda results, *_: results
    )
    ours, _, x, w = make_problem("lstm", "plain", device)
    with pytest.raises(RuntimeError):
        MODES[mode](ours, x, w)


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize("layout", ["padded", "packed", "lengths", "full lengths"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("cell", CELLS)
def test_stack_in_eval_mode_is_one_call(cell, bias, layout, device):
    options = {"num_layers": 3, "bidirectional": True, "dropout": 0.5, "bias": bias}
    layer, x = make_layer(cell, 2, 3, **options, device=device).eval(), sequence(device, 4, 3)
    lengths = torch.tensor([4, 4, 4] if layout in ("padded", "full lengths") else [2, 4, 1])
    states = [state.requires_grad_() for state in random_state(layer, 3)]
    if layout == "packed":
        output, final = layer(pack_padded_sequence(x, lengths, False, False), as_hx(states))
        actual = flatten((pad_packed_sequence(output)[0], final))
    else:
        actual = flatten(layer(x, as_hx(states), lengths=None if layout == "padded" else lengths))
    assert len(cudnn_nodes(actual[0])) == 1

    def derivatives(results):
        leaves, loss = [x, *states, *layer.parameters()], sum(r.sin().sum() for r in results)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return results, first, gradients(first, leaves)

    assert_matches(derivatives(actual), derivatives(loop(layer, x, states, lengths.to(device))))


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize("mode", ["backward", "double_backward", "is_grads_batched"])
def test_layer_applied_to_its_own_output(mode, device):
    """The rebuilt graph must not count the earlier use of the weights a second time."""
    layer = make_layer("gru", 2, 2, device=device)

    def ours(x, w):
        y, h = func.functional_call(layer, {"weight_hh_l0": w}, x)
        return func.functional_call(layer, {"weight_hh_l0": w}, (y, h))[0]

    def oracle(x, w):
        parameters = dict(layer.named_parameters(), weight_hh_l0=w)
        y, h = loop(layer, x, parameters=parameters)
        return loop(layer, y, [h], parameters=parameters)[0]

    compare(
        mode, Problem(ours, oracle, sequence(device, 3, 2).detach(), layer.weight_hh_l0.detach())
    )


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_transform_of_a_backward_pass_whose_graph_was_built_outside(transform, device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 3, 2)

    def jacobian(y):
        def pull(v):
            return torch.autograd.grad(y, x, v, create_graph=transform is func.jacrev)[0]

        return transform(pull)(torch.ones_like(y))

    assert_matches(jacobian(layer(x)[0]), jacobian(loop(layer, x)[0]))


@pytest.mark.usefixtures("vendor")
def test_batched_backward_in_inference_mode(device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 3, 2)
    outputs, rows = (layer(x)[0], loop(layer, x)[0]), torch.randn(2, 3, 2, 3).to(x)
    with torch.inference_mode():
        assert_matches(*(torch.autograd.grad(y, x, rows, is_grads_batched=True) for y in outputs))


@pytest.mark.parametrize("name", ["vendor", "reference"])
def test_checkpoint_recomputes_once_on_the_route_of_its_first_run(name, device):
    layer, x, runs = make_layer("gru", 2, 2, device=device), sequence(device, 3, 2), []

    def region(x):
        runs.append(x)
        mapped = func.vmap(layer, 1, 1)(layer(x)[0])[0]  # our sweeps, between two vendor's calls
        return layer(mapped)[0].sin()

    with bs.backend(name):
        y = checkpoint(region, x, use_reentrant=False)
    expected = loop(layer, loop(layer, loop(layer, x)[0])[0])[0].sin()
    assert_matches(*(gradients([result], layer.parameters()) for result in (y, expected)))
    assert len(runs) == 2


@pytest.mark.usefixtures("vendor")
def test_parameters_are_left_where_they_are(device):
    layer = make_layer("projected", 2, 3, num_layers=2, device=device)

    def places():
        return [(p.data_ptr(), p._version) for p in layer.parameters()]

    before = places()
    layer(sequence(device, 3, 2))[0].sum().backward()
    assert places() == before


@pytest.mark.usefixtures("vendor")
def test_layer_made_in_inference_mode(device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 3, 2)
    with torch.inference_mode():
        twin = copy.deepcopy(layer)
    with torch.no_grad():
        assert_matches(flatten(twin(x)), loop(layer, x))


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize("create_graph", [False, True])
def test_graph_is_freed_without_the_collector(create_graph, device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 3, 2)
    gc.disable()
    try:
        torch.autograd.grad(layer(x)[0].sum(), x, create_graph=create_graph)
        # A device's autograd thread holds its last task until it takes the next.
        x.new_ones((), requires_grad=True).sin().backward()
        watched = weakref.ref(x.untyped_storage())
        del x
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.usefixtures("vendor")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own look at a tensor
@pytest.mark.parametrize("disabled", [False, True])
def test_compiled_model_reaches_it_through_a_graph_break(disabled, device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 3, 2)
    call = torch.compiler.disable(layer) if disabled else layer
    torch.compiler.reset()
    y = torch.compile(lambda x: call(x.sin())[0], backend="aot_eager", fullgraph=not disabled)(x)
    assert len(cudnn_nodes(y)) == disabled
    assert_matches(gradients([y], [x]), gradients(loop(layer, x.sin())[:1], [x]))


@pytest.mark.usefixtures("vendor")
def test_lengths_are_not_packed_into_a_cuda_graph(monkeypatch, device):
    monkeypatch.setattr("backsweep.nn._dispatch._vendor.is_capturing", lambda _: True)
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 3, 2)
    assert not cudnn_nodes(layer(x, lengths=[3, 1])[0])


CALLS_IT_LACKS = {
    "reset": lambda layer, x: layer(x, reset=x[..., 0] > 0),
    "only padding": lambda layer, x: layer(x, lengths=[0, 0]),
    "no step": lambda layer, x: layer(x[:0]),
    "an empty packed step": lambda layer, x: layer(PackedSequence(x[0], torch.tensor([2, 0]))),
    "65536 steps": lambda layer, x: layer(x[:1].expand(2**16, -1, -1)),
}


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize("call", CALLS_IT_LACKS)
def test_our_sweeps_take_the_calls_that_it_lacks(call, device):
    layer, x = make_layer("tanh", 2, 3, device=device), sequence(device, 3, 2)
    actual = flatten(CALLS_IT_LACKS[call](layer, x))
    assert not cudnn_nodes(actual[0])
    with bs.backend("reference"), torch.no_grad():
        assert_matches(actual, flatten(CALLS_IT_LACKS[call](layer, x)))


@pytest.mark.usefixtures("vendor")
@pytest.mark.parametrize("transform", [func.grad, func.jacfwd, func.hessian])
def test_packed_input_that_a_transform_does_not_touch(transform, device):
    """Only `batch_sizes` is then wrapped, by the layer's own cast."""
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 3, 2).detach()
    packed, head = pack_padded_sequence(x, [3, 1]), torch.randn(3).to(x)
    h = loop(layer, x, lengths=torch.tensor([3, 1], device=device))[1]
    actual = transform(lambda head: (layer(packed)[1] @ head).sin().sum())(head)
    assert_matches(actual, transform(lambda head: (h @ head).sin().sum())(head))


@pytest.mark.usefixtures("vendor")
def test_vmap_over_lengths_alone(device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 3, 2)
    lengths = torch.tensor([[3, 1], [0, 2]], device=device)
    expected = torch.stack([loop(layer, x, lengths=each)[0] for each in lengths])
    assert_matches(func.vmap(lambda each: layer(x, lengths=each)[0])(lengths), expected)
