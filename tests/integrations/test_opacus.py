"""Opacus on converted models, against a float64 loop over one sample at a time."""

import copy
import gc
import itertools
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from opacus import GradSampleModule, PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from opacus.validators.errors import UnsupportedModuleError
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import backsweep as bs
from backsweep.integrations.opacus import prepare, restore
from tests.manual import assert_integration_is_documented
from tests.oracle import CELLS, as_hx, assert_matches, flatten, loop, make_layer, random_state

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG turned off",
    "ignore:Full backward hook is firing",  # Opacus's hook on a model's first layer
)

STEPS = 4
LOSSES = {"output": slice(1), "h": slice(1, 2), "last": slice(-1, None), "all": slice(None)}


def losses_of(results, on="all"):
    """Return a loss for each sample, from time-first results."""
    return sum((result + 1).sin().sum((0, 2)) for result in results[LOSSES[on]])


def one_by_one(model, loss_of_sample, batch):
    """Return each trainable parameter's gradients, [B, *shape]."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    rows = [
        torch.autograd.grad(loss_of_sample(slice(i, i + 1)), parameters, materialize_grads=True)
        for i in range(batch)
    ]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def grad_samples(model):
    return [p.grad_sample for p in model.parameters() if p.requires_grad]


class Tagger(nn.Module):
    """A model as a user of torch.nn would write it. It returns a loss for each sample."""

    def __init__(self, cell="lstm", on="all", ragged=None, **options):
        super().__init__()
        self.on, self.ragged = on, ragged
        self.table = nn.Embedding(7, 2, dtype=torch.float64)
        self.rnn = make_layer(cell, 2, 3, library=nn, **options)
        width = (self.rnn.proj_size or 3) * (1 + self.rnn.bidirectional)
        self.head = nn.Linear(width, 2, dtype=torch.float64)
        if on not in ("output", "all"):
            self.head.requires_grad_(False)  # Opacus refuses an unused parameter.

    def forward(self, words, lengths):
        x, first = self.table(words), self.rnn.batch_first
        if self.ragged == "packed":
            packed, state = self.rnn(pack_padded_sequence(x, lengths, first, enforce_sorted=False))
            output = pad_packed_sequence(packed, first, total_length=STEPS)[0]
        else:
            output, state = self.rnn(x, lengths=lengths if self.ragged else None)
        output, *final = flatten((self.head(output), state))
        return losses_of([output.transpose(0, 1) if first else output, *final], self.on)

    def expected(self, words, lengths):
        words = words.t() if self.rnn.batch_first else words

        def loss(i):
            x = self.table.weight[words[:, i]]
            output, *final = loop(self.rnn, x, lengths=lengths[i].to(x.device) if ragged else None)
            return losses_of([output @ self.head.weight.t() + self.head.bias, *final], self.on)

        ragged = self.ragged is not None
        return one_by_one(self, loss, words.shape[1])


def tagger(device, *arguments, **options):
    return prepare(bs.convert(Tagger(*arguments, **options).to(device)))


def make_private(model, batch_size=4, samples=12, **options):
    dataset = TensorDataset(
        torch.randint(7, (samples, STEPS)), torch.randint(1, STEPS + 1, (samples,))
    )
    return PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1),
        data_loader=DataLoader(dataset, batch_size),
        **{"noise_multiplier": 0.0, "max_grad_norm": 1.0, **options},
    )


def clipped_sum(gradients):
    norms = torch.cat([g.flatten(1) for g in gradients], 1).norm(dim=1)
    factors = (1 / (norms + 1e-6)).clamp(max=1)  # Opacus's guard against zero
    return [torch.einsum("b,b...->...", factors, g) for g in gradients]


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("on", LOSSES)
@pytest.mark.parametrize("ragged", [None, "lengths", "packed"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("is_deep", [False, True])
def test_per_sample_gradients(device, cell, on, ragged, batch_first, is_deep):
    options = {"num_layers": 2, "bidirectional": True} if is_deep else {}
    model = tagger(device, cell, on, ragged, batch_first=batch_first, **options)
    private, optimiser, _ = make_private(model, batch_first=batch_first)
    # As many samples as steps, so that no size gives the batch axis away; then other sizes.
    for lengths in torch.tensor([2, 4, 1, 3]), torch.tensor([3, 1, 2]), torch.tensor([2]):
        words = torch.randint(7, (STEPS, len(lengths)), device=device)
        words = words.t() if batch_first else words
        optimiser.zero_grad()
        private(words, lengths).mean().backward()
        assert_matches(grad_samples(model), model.expected(words, lengths))
        optimiser.step()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("wraps", [True, False])
def test_poisson_sampling_follows_a_loop_of_clipped_steps(device, reduction, wraps):
    model = tagger(device, ragged="lengths", batch_first=True)
    private, optimiser, loader = make_private(
        model, 2, 24, loss_reduction=reduction, wrap_model=wraps
    )
    sizes = []
    for words, lengths in itertools.chain(loader, loader, loader):
        words, before = words.to(device), [p.detach().clone() for p in model.parameters()]
        sizes.append(len(words))
        totals = clipped_sum(model.expected(words, lengths)) if len(words) else [0] * len(before)
        optimiser.zero_grad()
        getattr((private if wraps else model)(words, lengths), reduction)().backward()
        optimiser.step()
        rate = 0.1 / (2 if reduction == "mean" else 1)
        after = [p - rate * total for p, total in zip(before, totals, strict=True)]
        assert_matches(list(model.parameters()), after)
    assert {0, 1, 2, 3} <= set(sizes)


def test_an_empty_batch_still_gets_its_noise(device):
    model = tagger(device, batch_first=True)
    private, optimiser, _ = make_private(model, noise_multiplier=1.0)
    private(torch.zeros(0, STEPS, dtype=torch.long, device=device), None).mean().backward()
    optimiser.step()
    assert all(p.grad.isfinite().all() and p.grad.all() for p in model.parameters())


def test_batches_that_are_split_for_memory(device):
    model = tagger(device, batch_first=True)
    private, optimiser, loader = make_private(model, 12, poisson_sampling=False)
    words, lengths = loader.dataset.tensors
    expected = [total / 12 for total in clipped_sum(model.expected(words.to(device), lengths))]
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=5, optimizer=optimiser
    ) as pieces:
        for words, lengths in pieces:
            optimiser.zero_grad()
            private(words.to(device), lengths).mean().backward()
            optimiser.step()
    assert_matches([p.grad for p in model.parameters()], expected)


def test_ghost_clipping(device):
    class Identity(nn.Module):
        reduction = "mean"

        def forward(self, losses, _):
            return losses

    model = tagger(device, ragged="lengths", batch_first=True)
    model.table.requires_grad_(False)  # Opacus takes an embedding's norms in float32.
    private, optimiser, criterion, _ = make_private(
        model, grad_sample_mode="ghost", criterion=Identity()
    )
    words, lengths = torch.randint(7, (3, STEPS), device=device), torch.tensor([2, 4, 1])
    expected = [total / 4 for total in clipped_sum(model.expected(words, lengths))]
    criterion(private(words, lengths), None).backward()
    optimiser.step()
    assert_matches([p.grad for p in model.parameters() if p.requires_grad], expected)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("opacus_batch_first", [False, True])
def test_state_passed_between_calls_with_resets_and_empty_rows(device, cell, opacus_batch_first):
    layer = prepare(make_layer(cell, 2, 3, device=device))
    layer.bias_hh_l0.requires_grad_(False)
    private = GradSampleModule(layer, batch_first=opacus_batch_first, loss_reduction="sum")
    x = torch.randn(2, 5, 3, 2, dtype=torch.float64, device=device, requires_grad=True)
    start = [state.requires_grad_() for state in random_state(layer, 3)]
    lengths, reset = torch.tensor([5, 0, 2], device=device), torch.rand(5, 3, device=device) < 0.3

    def loss(i):
        _, *state = loop(layer, x[0, :, i], [s[:, i] for s in start], reset=reset[:, i])
        return losses_of(loop(layer, x[1, :, i], state, lengths[i])).sum()

    _, state = private(x[0], as_hx(start), reset=reset)
    losses_of(flatten(private(x[1], state, lengths=lengths))).sum().backward()
    assert_matches(grad_samples(layer), one_by_one(layer, loss, 3))
    inputs = [x, *start, layer.weight_hh_l0]
    assert_matches([t.grad for t in inputs], torch.autograd.grad(loss(slice(None)), inputs))


def test_steps_of_a_stateful(device):
    layer = make_layer("lstm", 2, 3, device=device)
    model = prepare(bs.nn.Stateful(layer, detach=False))
    GradSampleModule(model, loss_reduction="sum")
    x = torch.randn(3, 4, 2, dtype=torch.float64, device=device)
    losses_of([torch.stack([model.step(x_t) for x_t in x])]).sum().backward()
    expected = one_by_one(layer, lambda i: losses_of(loop(layer, x[:, i]), "output"), 4)
    assert_matches(grad_samples(layer), expected)


def test_dropout_has_the_masks_of_the_forward_pass(device):
    plain = make_layer("lstm", 2, 3, num_layers=3, dropout=0.5, device=device)
    layer, x = prepare(copy.deepcopy(plain)), torch.randn(5, 4, 2).to(plain.weight_ih_l0)
    private = GradSampleModule(layer)
    torch.manual_seed(1)
    losses_of(flatten(private(x))).mean().backward()

    def loss(i):
        torch.manual_seed(1)
        return losses_of(flatten(plain(x)))[i]

    assert_matches(grad_samples(layer), one_by_one(plain, loss, 4))


def test_float32(device):
    layer = prepare(make_layer("lstm", 2, 3, dtype=torch.float32, device=device))
    x = torch.randn(5, 4, 2, device=device)
    losses_of(flatten(GradSampleModule(layer)(x))).mean().backward()
    expected = one_by_one(layer, lambda i: losses_of(loop(layer, x[:, i])), 4)
    torch.testing.assert_close(grad_samples(layer), expected)


def test_no_graph_outlives_its_backward_pass(device):
    layer = prepare(make_layer("gru", 2, 3, device=device))
    x = torch.randn(5, 4, 2, dtype=torch.float64, device=device)
    storage = weakref.ref(x.untyped_storage())
    loss = GradSampleModule(layer)(x)[1].sum()
    loss.backward()
    del x
    gc.collect()
    assert storage() is None


def test_names_hooks_and_the_way_back(device):
    model = bs.convert(Tagger(batch_first=True).to(device))
    named, keys, calls = list(model.named_parameters()), list(model.state_dict()), []
    private, _, _ = make_private(prepare(prepare(model)))
    model.rnn.register_forward_hook(lambda _, inputs, result: calls.append(inputs[0].shape))
    words = torch.randint(7, (3, STEPS), device=device)
    private(words, None).mean().backward()
    assert calls == [(3, STEPS, 2)]
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in named]
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="to_standard_module"):
        restore(private)
    model = restore(private.to_standard_module())
    assert type(model.rnn) is bs.nn.LSTM
    assert type(bs.revert(model).rnn) is nn.LSTM


def test_a_copy_has_gradients_of_its_own(device):
    model = tagger(device, batch_first=True)
    twin = GradSampleModule(copy.deepcopy(model))
    words = torch.randint(7, (3, STEPS), device=device)
    twin(words, None).mean().backward()
    assert_matches(grad_samples(twin), model.expected(words, None))
    assert not any(hasattr(p, "grad_sample") for p in model.parameters())


def test_a_layer_that_was_not_prepared_is_refused(device):
    model = bs.convert(Tagger("gru", batch_first=True).to(device))
    with pytest.raises(UnsupportedModuleError, match=r"prepare\(model\)"):
        make_private(model)
    private = GradSampleModule(model)
    with pytest.raises(ValueError, match=r"prepare\(model\)"):
        private(torch.randint(7, (3, STEPS), device=device), None)
    with pytest.raises(ValueError, match="before it"):
        prepare(private)


FORGETFUL = """
import sys, warnings, torch, backsweep as bs, backsweep.integrations
assert not {"avalanche", "lightning", "opacus"} & set(sys.modules)
from opacus import GradSampleModule
warnings.simplefilter("ignore")
class Decoder(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer, torch.nn.Parameter(torch.ones(()))
    def forward(self, x, h=None):
        return self.scale * self.layer(x, h)[0]
for module in [
    bs.nn.RNN(2, 3), bs.nn.GRU(2, 3), bs.nn.LSTM(2, 3), Decoder(bs.nn.GRU(2, 3)),
    bs.nn.RNNCell(2, 3), bs.nn.GRUCell(2, 3), bs.nn.LSTMCell(2, 3),
    bs.nn.Recurrence(torch.nn.GRUCell(2, 3)), bs.nn.Stateful(bs.nn.GRU(2, 3), learn_initial=True),
]:
    private = GradSampleModule(module)
    x = torch.randn(4, 2) if isinstance(module, torch.nn.RNNCellBase) else torch.randn(4, 4, 2)
    try:
        private(x)
    except ValueError as error:
        print(str(error).startswith("Opacus has no per-sample rule"))
    private.eval()(x)
    private.train().to_standard_module()(x)
"""


@pytest.mark.cpu_only
def test_refused_even_if_the_integration_was_never_imported():
    run = subprocess.run([sys.executable, "-c", FORGETFUL], capture_output=True, text=True)
    assert (run.stdout.split(), run.returncode) == (["True"] * 9, 0), run.stderr


def with_own_parameter():
    model = nn.ModuleList([bs.nn.GRU(2, 3)])
    model.start = nn.Parameter(torch.zeros(3))
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: bs.nn.GRUCell(2, 3), "from step to step"),
        (lambda: bs.nn.Stateful(bs.nn.GRU(2, 3), learn_initial=True), "initial_0"),
        (with_own_parameter, "parameter of its own, start"),
        (lambda: weight_norm(bs.nn.GRU(2, 3), "weight_hh_l0"), "parametrisation"),
    ],
)
def test_what_opacus_might_get_wrong_is_refused(build, reason):
    model = nn.ModuleList([bs.nn.GRU(2, 3), build()])
    with pytest.raises(ValueError, match=reason):
        prepare(model)
    assert type(model[0]) is bs.nn.GRU


@pytest.mark.parametrize(
    "build",
    [
        lambda: bs.nn.GRUCell(2, 3),
        lambda: bs.nn.Stateful(prepare(bs.nn.GRU(2, 3)), learn_initial=True),
    ],
)
def test_opacus_refuses_those_too(build):
    with pytest.raises(UnsupportedModuleError, match=r"bs\.record"):
        make_private(build())


def test_modes_that_bypass_the_rule_raise(device):
    with pytest.raises(ValueError, match="grad_sample_mode='hooks'"):
        make_private(tagger(device), grad_sample_mode="functorch")
    private, _, _ = make_private(tagger(device, batch_first=True), grad_sample_mode="ew")
    with pytest.raises(RuntimeError, match="Expanded Weights"):
        private(torch.randint(7, (3, STEPS), device=device), torch.tensor([1, 2, 3]))


def test_rows_that_are_not_the_samples_raise(device):
    private = GradSampleModule(prepare(make_layer("gru", 2, 3, device=device)))
    x = torch.randn(5, 4, 2, dtype=torch.float64, device=device)
    with pytest.raises(ValueError, match="no batch axis"):
        private(x[:, 0])
    with pytest.raises(ValueError, match="batches of 2 and 4"):
        (private(x)[1].sum() + private(x[:, 2:])[1].sum()).backward()


class Sorting(nn.Module):
    """It sorts its rows by length for the layer, in torch's old idiom."""

    def __init__(self, trains, unsorts=True):
        super().__init__()
        self.unsorts = unsorts
        self.table = nn.Embedding(7, 2).requires_grad_("table" in trains)
        self.rnn = bs.nn.GRU(2, 3, batch_first=True)
        self.head = nn.Linear(3, 2).requires_grad_("head" in trains)

    def forward(self, words, lengths):
        lengths, order = lengths.sort(descending=True, stable=True)
        h = self.rnn(pack_padded_sequence(self.table(words)[order], lengths, True))[1][-1]
        return self.head(h[order.argsort()] if self.unsorts else h)


@pytest.mark.parametrize(
    ("trains", "unsorts"), [("head", True), ("table", False), ("table head", True), ("", True)]
)
@pytest.mark.parametrize("batch", [4, 200])
def test_rows_sorted_around_a_layer_raise(trains, unsorts, batch, device):
    model = prepare(Sorting(trains, unsorts).to(device))
    private, _, _ = make_private(model)
    words, lengths = torch.randint(7, (batch, STEPS), device=device), torch.full([batch], 2)
    lengths[-2] = 1  # Only the last two rows change places.
    with pytest.raises(ValueError, match="reaches other rows"):
        private(words, lengths)
    assert all(grad_sample is None for grad_sample in grad_samples(model))


def test_rows_that_are_in_order_already_do_not(device):
    model = prepare(Sorting("table head").to(device, torch.float64))
    words, lengths = torch.randint(7, (4, STEPS), device=device), torch.tensor([4, 3, 3, 1])
    plain = restore(copy.deepcopy(model))
    GradSampleModule(model, loss_reduction="sum")(words, lengths).square().sum().backward()
    expected = one_by_one(plain, lambda i: plain(words[i], lengths[i]).square().sum(), 4)
    assert_matches(grad_samples(model), expected)


def test_a_backward_pass_that_is_not_linear_is_not_taken_for_sorting(device):
    def clamp_gradient(module, inputs):
        inputs[0].register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))

    model = tagger(device, batch_first=True)
    model.head.register_forward_pre_hook(clamp_gradient)
    words = torch.randint(7, (5, STEPS), device=device)
    GradSampleModule(model)(words, None).mean().backward()
    assert_matches(grad_samples(model)[-2:], model.expected(words, None)[-2:])


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("earlier", ["training", "evaluation", "some rows kept"])
def test_state_from_an_earlier_batch_raises(is_frozen, earlier, device):
    rnn = bs.nn.Stateful(bs.nn.GRU(2, 3, batch_first=True).requires_grad_(not is_frozen))
    model = prepare(nn.Sequential(rnn, nn.Linear(3, 1)).to(device))
    private, x = GradSampleModule(model), torch.randn(4, 5, 2, device=device)
    if earlier == "evaluation":
        with torch.no_grad():
            private.eval()(x), private(x)
    else:
        (private(x) + private(x)).mean().backward()  # Chunks of one batch may follow each other.
    if earlier == "some rows kept":
        bs.keep(model, [3, 2, 1, 0])
    with pytest.raises(ValueError, match=r"bs\.reset\(model\) before each batch"):
        private.train()(x)
    bs.reset(model)
    private(x).mean().backward()
    restore(private.to_standard_module())(x)


@pytest.mark.parametrize(
    ("trains", "is_frozen", "batch"), [("table head", True, 5), ("", False, 2)]
)
def test_sorting_is_seen_around_a_frozen_layer_and_at_any_size(trains, is_frozen, batch, device):
    model = Sorting(trains, unsorts=not is_frozen).to(device)
    model.rnn.requires_grad_(not is_frozen)
    private = GradSampleModule(prepare(model))
    with pytest.raises(ValueError, match="reaches other rows"):
        private(
            torch.randint(7, (batch, STEPS), device=device),
            torch.arange(1, batch + 1).clamp(max=STEPS),
        )


class Around(nn.Module):
    def __init__(self, run, device):
        super().__init__()
        self.rnn, self.run = make_layer("gru", 2, 3, batch_first=True, device=device), run

    def forward(self, x):
        return self.run(self.rnn, x)


def test_a_sample_folded_into_several_rows_raises(device):
    def in_windows(rnn, x):
        return rnn(x.view(-1, 2, 2))[1].view(len(x), -1)

    private = GradSampleModule(prepare(Around(in_windows, device)))
    with pytest.raises(ValueError, match=r"rnn ran on 6 rows.* 3 samples"):
        private(torch.randn(3, 4, 2, dtype=torch.float64, device=device))


@pytest.mark.parametrize(
    "run",
    [
        lambda rnn, x: (output := rnn(x)[0], output.mean((0, 2))),
        lambda rnn, x: checkpoint(rnn, x, use_reentrant=False),
    ],
    ids=["with a statistic of each step", "checkpointed"],
)
def test_as_many_steps_as_samples(run, device):
    model, x = Around(run, device), torch.randn(4, 4, 2, dtype=torch.float64, device=device)
    GradSampleModule(prepare(model), loss_reduction="sum")(x)[0].square().sum().backward()
    expected = one_by_one(
        model, lambda i: loop(model.rnn, x[i].transpose(0, 1))[0].square().sum(), 4
    )
    assert_matches(grad_samples(model), expected)


def test_a_converted_subclass_with_only_a_constructor(device):
    class Small(nn.GRU):
        def __init__(self):
            super().__init__(2, 3, dtype=torch.float64, device=device)

    layer, x = prepare(bs.convert(Small())), torch.randn(5, 4, 2).to(device, torch.float64)
    private = GradSampleModule(layer)
    losses_of(flatten(private(x))).mean().backward()
    expected = one_by_one(layer, lambda i: losses_of(loop(layer, x[:, i])), 4)
    assert_matches(grad_samples(layer), expected)
    assert isinstance(restore(private.to_standard_module()), Small)


@pytest.mark.cpu_only
def test_a_prepared_model_that_commit_527fe99_pickled():
    saved = torch.load(Path(__file__).with_name("prepared_gru.pt"), weights_only=False)
    private = GradSampleModule(saved["model"], batch_first=False, loss_reduction="sum")
    output = private(saved["x"])[0]
    torch.testing.assert_close(output, saved["expected"])
    output.sum().backward()
    found, layer = grad_samples(private), restore(private.to_standard_module())
    expected = one_by_one(layer, lambda rows: layer(saved["x"][:, rows])[0].sum(), 2)
    torch.testing.assert_close(found, expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [prepare, restore])
def test_reference(function):
    assert_integration_is_documented(function)
