"""Each method treats a complex parameter as it does the same one stored as real pairs."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from backsweep.continual import AGEM, EWC, MAS, SI, fisher, mas
from tests.models.complex import LRU, assert_as_twin, named_grads, with_real_pairs
from tests.models.parts import parts
from tests.oracle import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:.*by a batched backward pass")


@pytest.fixture
def batch(device):
    x = torch.randn(4, 3, 3, dtype=torch.float64, device=device)
    return x, torch.tensor([0, 1, 1, 0], device=device)


@pytest.mark.parametrize("takes_parts", [False, True])
@pytest.mark.parametrize("kind", ["empirical", "sampled", "exact", "mas"])
def test_importance(kind, takes_parts, batch, device):
    def through_parts(model, batch):
        pairs = torch.view_as_real(model.B) if model.B.is_complex() else model.B
        return (batch[0][:, 0] @ pairs[..., 0].T).tanh() @ pairs[..., 1], batch[1]

    def importance(model):
        torch.manual_seed(0)
        options = {"forward": through_parts if takes_parts else None}
        if kind == "mas":
            return mas(model, [batch], **options)
        return fisher(model, [batch], kind, **options)

    model = LRU(device)
    assert_as_twin(importance(model), importance(with_real_pairs(model)))


def reloaded(method, fresh):
    torch.save(method.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize("kind", [EWC, MAS, SI])
def test_penalties_and_their_checkpoints(kind, decay, batch, device):
    def train(model):
        method = kind(model, 2.0, decay=decay)
        optimiser = torch.optim.SGD(model.parameters(), 0.01, foreach=False)  # for lazy conjugates
        assert method.penalty().dtype == torch.float64
        for labels in batch[1], 1 - batch[1], batch[1]:
            for _ in range(2):
                optimiser.zero_grad()
                (F.cross_entropy(model(batch[0]), labels) + method.penalty()).backward()
                optimiser.step()
                if kind is SI:
                    method.update()
                method = reloaded(method, kind(model))
            method.consolidate([(batch[0], labels)])
        return method

    twin = with_real_pairs(model := LRU(device))
    model.C = nn.Parameter(model.C.detach().conj().resolve_conj().conj())  # lazily conjugated
    method, expected = train(model), train(twin)
    assert_as_twin(method.importance, expected.importance)
    assert_as_twin(method.anchor, expected.anchor)
    torch.testing.assert_close(method.penalty(), expected.penalty(), rtol=1e-10, atol=0)


def test_agem(batch, device):
    twin = with_real_pairs(model := LRU(device))
    for each in model, twin:
        (agem := AGEM(each)).consolidate([batch])
        (-F.cross_entropy(each(batch[0][:3]), batch[1][:3])).backward()
        assert reloaded(agem, AGEM(each)).project()
    assert_as_twin(named_grads(model), named_grads(twin))


def test_a_complex_parameter_may_grow(batch, device):
    model = LRU(device)
    (ewc := EWC(model)).consolidate([batch])
    model.B = nn.Parameter(torch.cat([model.B + 1j, model.B]).detach())
    assert_matches(ewc.penalty(), 50 * ewc.importance["B"].imag.sum())


def test_a_parameter_must_stay_real_or_complex(batch, device):
    model = LRU(device)
    (ewc := EWC(model)).consolidate([batch])
    model.B = nn.Parameter(model.B.detach().abs())
    with pytest.raises(ValueError, match=r"B was consolidated as torch\.complex128.*forget"):
        ewc.penalty()
    with pytest.raises(ValueError, match="B is real in one and complex in the other"):
        reloaded(ewc, EWC(model))


def test_a_complex_output_needs_a_loss_function(batch, device):
    def importance(model):
        return fisher(model, [batch], likelihood=lambda z, _: z.abs().sum(1), forward=features)

    def features(model, batch):
        return model.features(batch[0]), None

    model = LRU(device)
    assert_as_twin(importance(model), importance(with_real_pairs(model)))
    with pytest.raises(TypeError, match=r"must be real.*view_as_real"):
        mas(model, [batch], forward=features)


def test_a_time_first_output_is_found_from_complex_inputs_and_zero_weights(device):
    model = parts(W=torch.zeros(3, 3, dtype=torch.cdouble).to(device))
    x = torch.randn(4, 4, 3, dtype=torch.cdouble).to(device)
    with pytest.raises(ValueError, match="batch_dim=1"):
        mas(model, [x], forward=lambda model, x: ((x.cumsum(0) @ model.W).real, None))
