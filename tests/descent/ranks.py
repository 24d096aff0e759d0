"""What each of two ranks runs. A scenario asserts that its step is that of the whole batch."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import backsweep as bs
from backsweep.descent import PCGrad, UPGrad, backward
from tests.models.parts import as_matrix, descend_by_loop, grads, jacobian_by_loop, parts, per_row
from tests.oracle import assert_matches, loop
from tests.ranks import Scenarios

scenario = Scenarios()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(30, 40), bs.nn.GRU(40, 30, batch_first=True)
        self.heads = nn.ModuleList(nn.Linear(30, 2) for _ in range(3))

    def forward(self, words, oracle=False):
        """Return the features, and the losses as [tasks, samples]."""
        x = self.table(words)
        features = loop(self.rnn, x.transpose(0, 1))[1] if oracle else self.rnn(x)[1]
        return features, torch.stack([(4 * head(features[0])).sin().sum(1) for head in self.heads])


def start(sizes, device):
    """Return the model, the whole batch, and this rank's shard."""
    torch.manual_seed(0)
    words = torch.randint(30, (sum(sizes), 3), device=device)
    return Model().to(device, torch.float64), words, words.split(sizes)[dist.get_rank()]


@scenario(even=([3, 3], True), uneven=([5, 1], True), empty=([0, 4], True), untaped=([2, 3], False))
def per_sample(sizes, taped, device):
    model, words, shard = start(sizes, device)
    wrapped, optimiser = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        expected = descend_by_loop(model(words, True)[1].sum(0), model.parameters(), UPGrad())
        optimiser.zero_grad()
        with bs.record(wrapped) as tape:
            losses = wrapped(shard)[1].sum(0)
        options = {"tape": tape} if taped else {"per_sample": True}
        weights = backward(losses, wrapped.parameters(), UPGrad(), **options)
        assert_matches((weights, grads(model)), expected)
        optimiser.step()


@scenario(
    even=([3, 3], {}),
    uneven=([5, 1], {}),
    unused=([2, 2], {"find_unused_parameters": True}),
    bucket_views=([2, 2], {"gradient_as_bucket_view": True}),
)
def per_task_between_ordinary_steps(sizes, options, device):
    model, words, shard = start(sizes, device)
    twin, wrapped = copy.deepcopy(model), DistributedDataParallel(model, **options)
    expected = descend_by_loop(twin(words, True)[1].mean(1), twin.parameters(), UPGrad())
    (twin(words)[1].sum() / 2).backward()
    size = None if len(set(sizes)) == 1 else len(shard)
    for _ in range(3):
        model.zero_grad()
        losses = wrapped(shard)[1].mean(1)
        weights = backward(losses, wrapped.parameters(), UPGrad(), shard_size=size)
        assert_matches((weights, grads(model)), expected)
        model.zero_grad()
        wrapped(shard)[1].sum().backward()
        assert_matches(grads(model), grads(twin))


@scenario()
def static_graph(device):
    model, words, shard = start([2, 2], device)
    twin, wrapped = copy.deepcopy(model), DistributedDataParallel(model, static_graph=True)
    expected = descend_by_loop(twin(words, True)[1].mean(1), twin.parameters(), UPGrad())[1]
    (twin(words)[1].mean(1).sum()).backward()
    losses = wrapped(shard)[1].mean(1)
    with pytest.raises(ValueError, match="static_graph"):
        backward(losses, wrapped.parameters(), UPGrad())
    for _ in range(2):
        losses.sum().backward()
        assert_matches(grads(model), grads(twin))
        model.zero_grad()
        backward(wrapped(shard)[1].mean(1), wrapped.parameters(), UPGrad())
        assert_matches(grads(model), expected)
        model.zero_grad()
        losses = wrapped(shard)[1].mean(1)


@scenario(listed=(True,), unlisted=(False,))
def heads(listed, device):
    model, words, shard = start([1, 4], device)
    trunk = [*model.table.parameters(), *model.rnn.parameters()]
    whole = model(words, True)[1].mean(1)
    expected = descend_by_loop(whole, trunk, UPGrad())
    own = torch.autograd.grad(whole.sum(), list(model.heads.parameters()))
    wrapped = DistributedDataParallel(model)
    features, losses = wrapped(shard)
    params = model.parameters() if listed else trunk
    options = {"features": features, "shard_size": len(shard)}
    weights = backward(list(losses.mean(1)), params, UPGrad(), **options)
    assert_matches((weights, [p.grad for p in trunk]), expected)
    assert_matches(grads(model.heads), own)


@scenario()
def a_head_that_one_rank_uses(device):
    model, words, shard = start([2, 3], device)
    whole = model(words, True)[1]
    used = list(model.parameters())[:-2]
    expected = descend_by_loop(torch.cat([whole[0, :2], whole[1, 2:]]), used, UPGrad())
    with bs.record(model) as tape:
        features, _ = model(shard)
        losses = (4 * model.heads[dist.get_rank()](features[0])).sin().sum(1)
    weights = backward(losses, model.parameters(), UPGrad(), tape=tape)
    assert_matches((weights, [p.grad for p in used]), expected)
    assert grads(model.heads[2]) == [None, None]


@scenario()
def a_random_weighting_is_drawn_once(device):
    model, words, shard = start([4, 4], device)
    weightings = [PCGrad(torch.Generator().manual_seed(seed)) for seed in (0, dist.get_rank())]
    expected = descend_by_loop(model(words, True)[1].sum(0), model.parameters(), weightings[0])
    weights = backward(model(shard)[1].sum(0), model.parameters(), weightings[1], per_sample=True)
    assert_matches((weights, grads(model)), expected)


@scenario(uneven=([4, 1],), empty=([0, 5],))
def torchjd_per_sample(sizes, device):
    from tests.descent import aggregators

    model, words, shard = start(sizes, device)
    parameters = list(model.parameters())
    jacobian = as_matrix(jacobian_by_loop(model(words, True)[1].sum(0), parameters))
    for name in "TrimmedMean", "GradDrop", "ExcessMTLWeighting", "UPGrad":
        ours, theirs = aggregators.make(name, jacobian), aggregators.as_aggregator(name, jacobian)
        for seed in 0, 2:
            model.zero_grad()
            with bs.record(model) as tape:
                losses = model(shard)[1].sum(0)
            torch.manual_seed(seed + dist.get_rank())
            weights = backward(losses, parameters, ours, tape=tape)
            torch.manual_seed(seed)
            expected = aggregators.by_torchjd(theirs, jacobian)
            assert_matches((weights, aggregators.update_of(parameters)), expected, 1e-8)


@scenario()
def torchjd_per_task_with_heads(device):
    from torchjd.aggregation import TrimmedMean

    model, words, shard = start([1, 4], device)
    trunk = [*model.table.parameters(), *model.rnn.parameters()]
    whole = model(words, True)[1].mean(1)
    medians = [rows.median(0).values for rows in jacobian_by_loop(whole, trunk)]
    own = torch.autograd.grad(whole.sum(), list(model.heads.parameters()))
    features, losses = model(shard)
    call = {"losses": list(losses.mean(1)), "features": features, "shard_size": len(shard)}
    with pytest.raises(ValueError, match="kinds of weighting"):
        backward(params=trunk, weighting=TrimmedMean(1) if dist.get_rank() else UPGrad(), **call)
    assert backward(params=model.parameters(), weighting=TrimmedMean(1), **call) is None
    assert_matches(grads(model), [*medians, *own])


@scenario(per_sample=(True,), per_task=(False,))
def complex_parameters(taped, device):
    torch.manual_seed(0)
    shapes = {"W": (3, 3), "gain": ()}
    model = parts(**{n: torch.randn(s, dtype=torch.cdouble).to(device) for n, s in shapes.items()})
    x = torch.randn(4, 3, dtype=torch.float64, device=device)

    def losses(x):
        values = ((x @ model.W.real).tanh() @ model.W.imag * model.gain.imag).sin()
        return values.sum(1) if taped else values.mean(0)

    expected = descend_by_loop(losses(x), model.parameters(), UPGrad())
    with bs.record(model) as tape:
        own = losses(x.chunk(2)[dist.get_rank()])
    weights = backward(own, model.parameters(), UPGrad(), tape=tape if taped else None)
    assert_matches((weights, grads(model)), expected)


@scenario()
def a_step_of_one_rank_alone(device):
    model, _, shard = start([2, 3], device)
    alone = dist.new_group([0])
    for options in {"distributed": False}, {"group": alone}:
        if dist.get_rank() == 0:
            model.zero_grad()
            expected = descend_by_loop(model(shard, True)[1].mean(1), model.parameters(), UPGrad())
            weights = backward(model(shard)[1].mean(1), model.parameters(), UPGrad(), **options)
            assert_matches((weights, grads(model)), expected)


@scenario(taped=(True,), untaped=(False,))
def overflow_on_one_rank_skips_the_step_on_both(taped, device):
    model, _, shard = start([2, 2], device)
    optimiser = torch.optim.SGD(model.float().parameters(), 1)
    before, scaler = copy.deepcopy(model.state_dict()), torch.amp.GradScaler(device.type)
    with bs.record(model) as tape:
        losses = per_row(model(shard)[0][0]) * (1e36 if dist.get_rank() else 1)
    backward(scaler.scale(losses), model.parameters(), UPGrad(), tape=tape if taped else None)
    scaler.step(optimiser)
    assert_matches(model.state_dict(), before, 0)


@scenario()
def bad_input_on_one_rank_raises_on_both(device):
    model, _, shard = start([2, 3], device)
    is_bad, parameters = dist.get_rank() == 1, list(model.parameters())
    losses = model(shard)[1].mean(1)
    for bad, message in [
        ({"losses": losses / 0}, "not finite"),
        ({"losses": losses[:2]}, r"\[3, 2\] losses"),
        ({"params": parameters[1:]}, "different params"),
        ({"shard_size": 3}, "on all or on none"),
        ({"weighting": lambda gramian: gramian}, "shape"),
    ]:
        call = {"losses": losses, "params": parameters, "weighting": UPGrad()}
        with pytest.raises((ValueError, RuntimeError), match=message):
            backward(**call | bad if is_bad else call)
    assert grads(model) == [None] * len(parameters)


if __name__ == "__main__":
    scenario.main()
