"""Replay and DER++, against torch's losses on a float64 loop; and the memory that GEM shares."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from backsweep.continual import AGEM, GEM, Replay
from tests.continual.models import Tagger, batches, drift, gradients, grown, huber, mse
from tests.oracle import assert_matches, loop

LOSSES = {
    "categorical": F.cross_entropy,
    "bernoulli": F.binary_cross_entropy_with_logits,
    "gaussian": mse,
    "function": lambda output, target: huber(output, target).mean(),
}


@pytest.mark.parametrize("distill", [0, 0.7])
@pytest.mark.parametrize("name", [*LOSSES, "probabilities"])
def test_the_penalty_is_torchs_mean_loss_over_sequences_of_any_length(name, distill, device):
    model = Tagger().to(device, torch.float64).eval()
    likelihood = {"function": huber, "probabilities": "categorical"}.get(name, name)
    replay = Replay(model, strength=0.3, distill=distill, likelihood=likelihood)
    words = [torch.randint(7, shape) for shape in [(3, 2), (1, 5), (2, 2), (2, 4)]]
    targets = [torch.randn(*x.shape, 3).double().softmax(-1) for x in words]
    targets = [y.argmax(-1) for y in targets] if name == "categorical" else targets

    def outputs(span):
        return torch.cat([model(x.to(device), True).flatten(0, 1) for x in words[span]])

    stored = []
    for task in slice(2), slice(2, 4):
        replay.consolidate(list(zip(words[task], targets[task], strict=True)))
        stored.append(outputs(task).detach())
        drift(model)
    now, target = outputs(slice(4)), torch.cat([y.flatten(0, 1) for y in targets]).to(device)
    expected = 0.3 * LOSSES.get(name, F.cross_entropy)(now, target)
    expected = expected + distill * mse(now, torch.cat(stored))
    assert_matches(gradients(replay.penalty(), model), gradients(expected, model))


@pytest.mark.parametrize("padding", ["labels", "mask", "packed"])
def test_padding_counts_for_nothing_whatever_batch_a_sample_is_in(padding, device):
    model = Tagger().to(device, torch.float64).eval()
    words, lengths = torch.randint(7, (5, 4)), torch.tensor([4, 1, 2, 1, 3])
    live, labels = torch.arange(4) < lengths[:, None], torch.randint(3, (5, 4))

    def forward(model, batch):
        x, y, lengths = batch
        steps = int(lengths.max())
        output, y, live = model(x[:, :steps].to(device)), y[:, :steps], live_of(lengths, steps)
        if padding == "packed":
            return [pack_padded_sequence(t, lengths, True, False) for t in (output, y.to(device))]
        return (output, y, live) if padding == "mask" else (output, y.masked_fill(~live, -100))

    def live_of(lengths, steps):
        return torch.arange(steps) < lengths[:, None]

    replay = Replay(model, batch_size=2, distill=1.0, forward=forward)
    replay.consolidate(batches(words, labels, lengths, size=2))
    before = model(words.to(device), True)[live].detach()
    drift(model)
    now, replay.batch_size = model(words.to(device), True)[live], 5
    expected = F.cross_entropy(now, labels[live].to(device)) + mse(now, before)
    assert_matches(gradients(replay.penalty(), model), gradients(expected, model))


@pytest.mark.parametrize("kind", [list, tuple])
def test_lengths_as_python_numbers_stay_with_their_samples(kind, device):
    model = bs.nn.GRU(2, 3, batch_first=True).to(device, torch.float64)
    x, y, lengths = torch.randn(5, 4, 2).double(), torch.randint(3, (5,)), kind([4, 1, 2, 3, 1])
    replay = Replay(model, forward=lambda m, b: (m(b[0].to(device), lengths=b[2])[1][0], b[1]))
    replay.consolidate([(x[span], y[span], lengths[span]) for span in (slice(3), slice(3, 5))])
    steps = loop(model, x.to(device).transpose(0, 1))[0]
    last = torch.stack([steps[length - 1, row] for row, length in enumerate(lengths)])
    assert_matches(replay.penalty(), F.cross_entropy(last, y.to(device)))


@pytest.mark.parametrize("kind", [Replay, GEM, AGEM])
def test_an_item_that_only_has_the_size_of_the_batch_raises(kind, device):
    def forward(model, batch):
        x, y, scales = (item.to(device) for item in batch)
        return model(x * scales), y

    method = kind(nn.Linear(4, 3).to(device), forward=forward)
    with pytest.raises(ValueError, match="put in another order"):
        method.consolidate([(torch.randn(4, 4), torch.arange(4) % 3, 3 * torch.arange(4.0))])
    assert len(method) == 0


def test_a_model_may_be_random_in_eval_mode(device):
    model = nn.Linear(4, 3).to(device)
    replay = Replay(model, forward=lambda m, b: (F.dropout(9 * m(b[0].to(device))), b[1]))
    replay.consolidate([(torch.randn(4, 4), torch.arange(4) % 3)])
    assert len(replay) == 4


def test_time_first_samples_start_from_a_reset_and_leave_the_live_state(device):
    model = bs.nn.Stateful(bs.nn.GRU(2, 3), learn_initial=True).to(device, torch.float64)
    x, y = (torch.randn(4, 4, n).to(device, torch.float64) for n in (2, 3))
    options = {"distill": 1.0, "likelihood": "gaussian"}
    with pytest.raises(ValueError, match="batch_dims="):
        Replay(model, **options).consolidate([(x, y)])
    with pytest.raises(ValueError, match="batch_dim=1"):
        Replay(model, batch_dims=(1, 1), **options).consolidate([(x, y)])
    replay = Replay(model, batch_dim=1, batch_dims=(1, 1), **options)
    replay.consolidate([(x, y)])

    def from_the_start():
        return loop(model.layer, x, [model.initial_0.unsqueeze(1).expand(1, 4, 3)])[0]

    before = from_the_start().detach()
    drift(model)
    model(x[:, :3])
    state, now = model.state, from_the_start()
    expected = mse(now, y) + mse(now, before)
    assert_matches(gradients(replay.penalty(), model), gradients(expected, model))
    assert model.state is state


def test_outputs_with_the_batch_and_time_flattened_cannot_be_distilled(device):
    model = nn.Sequential(nn.Linear(2, 3), nn.Flatten(0, 1)).to(device)
    replay = Replay(
        model, distill=1.0, forward=lambda m, batch: (m(batch[0].to(device)), batch[1].flatten())
    )
    with pytest.raises(ValueError, match="keep the batch and time apart"):
        replay.consolidate([(torch.randn(4, 5, 2), torch.randint(3, (4, 5)))])
    assert len(replay) == 0


def test_an_empty_memory_has_no_penalty(device):
    replay = Replay(nn.Linear(2, 3).to(device, torch.float64), distill=1.0)
    with pytest.raises(ValueError, match="loader is empty"):
        replay.consolidate([])
    assert_matches(replay.penalty(), torch.zeros((), dtype=torch.float64, device=device), 0)
    assert replay


@pytest.mark.parametrize("masked", [None, -1000.0, -torch.inf])
def test_classes_that_a_sample_did_not_have_are_not_distilled(masked, device):
    """The head grows, or it stops masking a class."""
    model = nn.Sequential(nn.Linear(2, 3 if masked else 2)).to(device, torch.float64)
    if masked:
        model[0].bias.data[2] = masked
    x, y = torch.randn(6, 2).to(device, torch.float64), torch.arange(6, device=device) // 2
    replay = Replay(model, distill=1.0)
    replay.consolidate([(x[:4], y[:4])])
    first = model(x[:4])[:, :2].detach()
    model[0] = grown(model[0], 2, 3)
    replay.consolidate([(x[4:], y[4:])])
    second = model(x[4:]).detach()
    drift(model)
    now = model(x)
    changes = torch.cat([(now[:4, :2] - first).flatten(), (now[4:] - second).flatten()])
    expected = F.cross_entropy(now, y) + changes.square().mean()
    assert_matches(gradients(replay.penalty(), model), gradients(expected, model))


@pytest.mark.parametrize(
    ("make", "label"),
    [(Replay, 2), (lambda model: Replay(model, distill=1.0), 0), (GEM, 2), (AGEM, 2)],
)
def test_a_head_that_shrank_raises_and_changes_nothing(make, label, device):
    model = nn.Sequential(nn.Linear(2, 3)).to(device)
    method, x = make(model), torch.randn(4, 2, device=device)
    method.consolidate([(x, torch.full((4,), label))])
    before, model[0] = method.state_dict(), grown(model[0], 2, 2)
    model(x).sum().backward()
    gradient = model[0].weight.grad.clone()
    with pytest.raises(ValueError, match="If a head has shrunk"):
        method.penalty() if isinstance(method, Replay) else method.project()
    for entry in "rows", "generator":
        assert_matches(method.state_dict()[entry], before[entry], 0)
    assert_matches(model[0].weight.grad, gradient, 0)


def test_distillation_cannot_begin_later(device):
    replay = Replay(nn.Linear(2, 3).to(device))
    replay.consolidate([(torch.randn(4, 2), torch.zeros(4).long())])
    replay.distill = 1.0
    with pytest.raises(ValueError, match="outputs were not kept"):
        replay.penalty()


def test_dropout_stays_on_and_batch_norm_reads_its_running_statistics(device):
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    model.to(device, torch.float64)(x := torch.randn(4, 2).to(device, torch.float64))
    replay, twin, label = Replay(model), copy.deepcopy(model), torch.tensor([1], device=device)
    replay.consolidate([(x[:1], label)])
    twin[1].eval()
    torch.manual_seed(1)
    expected = gradients(F.cross_entropy(twin(x[:1]), label), twin)
    torch.manual_seed(1)
    penalty = replay.penalty()
    assert_matches(model.state_dict(), twin.state_dict(), 0)
    model(x)  # It moves the statistics, which the penalty's graph must not see.
    assert_matches(gradients(penalty, model), expected)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_norm_has_the_gradient_of_its_value(reentrant, device):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model.to(device, torch.float64)
    x, y = torch.randn(5, 2).to(device, torch.float64), torch.arange(5, device=device) % 3

    def forward(model, batch):
        hidden = model[0](batch[0].to(device))
        return checkpoint(model[1:], hidden, use_reentrant=reentrant), batch[1]

    replay = Replay(model, forward=forward)
    replay.consolidate([(x, y)])
    (penalty := replay.penalty()).backward()
    found = [penalty, *(parameter.grad for parameter in model.parameters())]
    assert_matches(found, gradients(F.cross_entropy(model(x), y), model))


def test_each_step_draws_other_samples_in_one_call(device):
    model, seen = nn.Linear(1, 2).to(device), []
    replay = Replay(model, batch_size=4)
    for task in torch.arange(12.0).view(3, 4, 1):
        replay.consolidate([(task, torch.zeros(4).long())])
    model.register_forward_pre_hook(lambda _, inputs: seen.append({*inputs[0].view(-1).tolist()}))
    with torch.no_grad():
        assert not any(replay.penalty().requires_grad for _ in range(30))
    assert [len(each) for each in seen] == [4] * 30
    assert set().union(*seen) == set(range(12))


def test_every_sample_is_equally_likely(device):
    model, counts = nn.Linear(1, 2).to(device), torch.zeros(20)
    loader = batches(torch.arange(20.0)[:, None], torch.zeros(20).long(), size=7)
    for _ in range(200):
        replay = Replay(model, capacity=5, batch_dims=(0, 0))
        replay.consolidate(loader[:2])
        replay.consolidate(loader[2:])
        kept = [int(x) for _, (x, _) in replay.state_dict()["rows"]]
        assert len(set(kept)) == len(replay) == 5
        counts[kept] += 1
    assert (counts - 50).abs().max() < 25  # four deviations


@pytest.mark.parametrize("kind", [Replay, GEM])
def test_a_bad_batch_leaves_the_memory(kind, device):
    method, good = kind(nn.Linear(1, 2).to(device), 3), (torch.randn(9, 1), torch.ones(9).long())
    method.consolidate([good])
    before = method.state_dict()
    with pytest.raises(ValueError, match="out of range"):
        method.consolidate([good, (torch.ones(1, 1), torch.tensor([2]))])
    for entry in "rows", "seen", "tasks", "generator", "class_dims":
        assert_matches(method.state_dict()[entry], before[entry], 0)


@pytest.mark.parametrize("option", [{"capacity": 0}, {"strength": -1}, {"distill": torch.nan}])
def test_bad_numbers(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Replay(nn.Linear(1, 2), **option)
