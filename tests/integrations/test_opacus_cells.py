"""Opacus on a `Recurrence`, against a float64 loop of one backward pass for each sample."""

import copy
import functools
import itertools
import pickle

import pytest
import torch
from opacus import GradSampleModule, PrivacyEngine
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import backsweep as bs
from backsweep import compiler
from backsweep.integrations.opacus import prepare, restore
from tests.integrations.test_opacus import clipped_sum, grad_samples, one_by_one
from tests.manual import run_page
from tests.oracle import assert_matches

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore:Secure RNG turned off", "ignore:Full backward hook is fir"),
]
slow_path = pytest.mark.filterwarnings("ignore::backsweep.SlowPathWarning")

STEPS = 4
manual = functools.cache(lambda: run_page("cells.md"))


class Reader(nn.Module):
    """It reads ids, learns its initial state, and has a frozen and an unused parameter."""

    def __init__(self):
        super().__init__()
        self.table, self.linear, self.norm = nn.Embedding(7, 3), nn.Linear(3, 3), nn.LayerNorm(3)
        self.start, self.log_A, self.unused = (nn.Parameter(torch.rand(3)) for _ in range(3))
        self.linear.bias.requires_grad_(False)

    def forward(self, ids, h):
        h = self.start.expand(len(ids), 3) if h is None else h
        h = -self.log_A.exp() * h.tanh() + self.norm(self.table(ids) + self.linear(h))
        return h.sin(), h


class Custom(nn.Module):
    """A leaky sum, with `change(self, h)` applied."""

    def __init__(self, change=lambda _, h: h):
        super().__init__()
        self.linear, self.change, self.total = nn.Linear(3, 3), change, torch.zeros(3)

    def forward(self, x, h):
        h = x.new_zeros(len(x), 3) if h is None else h
        h = self.change(self, self.linear(x) + h / 2)
        return h, h


class UnlikeFirstStep(Custom):
    def forward(self, x, h):
        return (self.linear(x).cos(),) * 2 if h is None else super().forward(x, h)


class Rotating(nn.Module):
    """Its state is complex, and its parameter the real view of a complex one."""

    def __init__(self):
        super().__init__()
        self.pole = nn.Parameter(torch.rand(3, 2))

    def forward(self, x, h):
        pole = torch.view_as_complex(self.pole)
        h = pole * (pole.new_zeros(len(x), 3) if h is None else h) + x
        return h.real, h


class AroundBuiltIn(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.gain = bs.nn.GRUCell(3, 3), nn.Parameter(torch.rand(3))

    def forward(self, x, h):
        h = self.gru(x, h)
        return self.gain * h, h


def loss_of(results):
    parts = (torch.view_as_real(x) if x.is_complex() else x for x in tree_leaves(results))
    return sum((part + 1).sin().sum() for part in parts)


def by_hand(cell, x, reset=None, reverse=False, state=None):
    """Return the outputs and the last state of one sample, `x` [T, 1, ...]."""
    outputs = [None] * len(x)
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        result = cell(x[t], None if reset is not None and reset[t] else state)
        outputs[t], state = (result[0], result) if isinstance(cell, nn.LSTMCell) else result
    return torch.stack(outputs), state


def private_layer(cell, **options):
    """Return a copy of `cell` for the oracle, and its layer under Opacus."""
    plain, layer = copy.deepcopy(cell.double()), prepare(bs.nn.Recurrence(cell, **options))
    return plain, GradSampleModule(layer, batch_first=layer.batch_first, loss_reduction="sum")


def inputs(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_exact(cell, x, **options):
    plain, private = private_layer(cell, **options)
    loss_of(private(x)).backward()
    expected = one_by_one(plain, lambda i: loss_of(by_hand(plain, x[:, i])), x.shape[1])
    assert_matches(grad_samples(private), expected)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("name", ["MinGRU", "SelectiveScan", "SLSTM", "LIF", "ConvLSTM"])
def test_cells_of_the_manual(name, compile, recwarn):
    cell = manual()[name](3, 8 if name == "SLSTM" else 2)
    assert_exact(cell, inputs(STEPS, 4, 3, *[3, 3] * (name == "ConvLSTM")), compile=compile)
    assert not (compile and [w for w in recwarn if w.category is bs.SlowPathWarning])


@pytest.mark.parametrize("compile", [True, pytest.param(False, marks=slow_path)])
@pytest.mark.parametrize(
    "options",
    [
        "",
        "final",
        "lengths",
        "packed",
        "lengths reset",
        "lengths reset reverse batch_first",
        "lengths checkpoint final",
    ],
)
def test_options(options, compile):
    has = options.split().__contains__
    settings = {"reverse": has("reverse"), "checkpoint": 2 if has("checkpoint") else None}
    plain, private = private_layer(
        Reader(), batch_first=has("batch_first"), compile=compile, **settings
    )
    ids, reset = torch.randint(7, (STEPS, 4)), torch.eye(4, dtype=torch.bool).roll(1, 1)
    lengths = [3, 4, 1, 2] if has("lengths") or has("packed") else [STEPS] * 4
    lay_out, used = torch.t if has("batch_first") else torch.clone, slice(has("final"), None)
    if has("packed"):
        output, state = private(pack_padded_sequence(ids, lengths, enforce_sorted=False))
        results = pad_packed_sequence(output)[0], state
    else:
        given = {"lengths": lengths, "reset": lay_out(reset)}
        results = private(lay_out(ids), **{k: v for k, v in given.items() if has(k)})
    loss_of(results[used]).backward()

    def loss(i):
        marks = reset[:, i] if has("reset") else None
        return loss_of(by_hand(plain, ids[: lengths[i.start], i], marks, has("reverse"))[used])

    assert_matches(grad_samples(private), one_by_one(plain, loss, 4))


def test_gradients_take_one_adjoint_sweep(monkeypatch):
    scans, run_scan = [], compiler.run_scan
    _, private = private_layer(Reader(), compile=True)
    loss = loss_of(private(torch.randint(7, (STEPS, 4))))
    monkeypatch.setattr(compiler, "run_scan", lambda *a: scans.append(a) or run_scan(*a))
    loss.backward()
    assert len(scans) == 1


@slow_path
@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (Custom, 1),
        (UnlikeFirstStep, STEPS),
        (lambda: Custom(lambda _, h: torch.special.i0(h.tanh())), STEPS),
        (Rotating, STEPS),
        (AroundBuiltIn, STEPS),
        (lambda: bs.nn.LSTMCell(3, 2), STEPS),
    ],
    ids=["one step", "first apart", "no kernel", "complex state", "holds a cell", "built in"],
)
def test_other_paths(build, steps):
    assert_exact(build(), inputs(steps, 4, 3), compile=True)


@slow_path
@pytest.mark.parametrize("compile", [True, False])
def test_dropout_rows_without_steps_and_gradients_of_inputs(compile):
    plain, private = private_layer(Custom(lambda _, h: F.dropout(h, 0.5)), compile=compile)
    given = inputs(STEPS, 4, 3).requires_grad_(), inputs(4, 3).requires_grad_()

    def loss(rows, layer=None):
        torch.manual_seed(1)
        layer = layer or bs.nn.Recurrence(plain, compile=compile)
        output, state = layer(*given, lengths=[0, 4, 2, 0])
        return loss_of((output[:, rows], state[rows]))

    loss(slice(None), private).backward()
    assert_matches(grad_samples(private), one_by_one(plain, loss, 4))
    assert_matches([x.grad for x in given], torch.autograd.grad(loss(slice(None)), given))


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.start, self.head = nn.Embedding(7, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.first = bs.nn.Recurrence(Custom(), True, compile=True)
        self.second = bs.nn.Recurrence(Custom(), True, compile=True, reverse=True)

    def forward(self, ids, lengths):
        y, h = self.first(self.table(ids), lengths=lengths)
        return self.head(self.second(y.tanh(), self.start(h), lengths=lengths)[1])[:, 0].sin()

    def expected(self, ids, lengths):
        def loss(i):
            y, h = by_hand(self.first.cell, self.table(ids[i, : lengths[i]].t()))
            return self.head(
                by_hand(self.second.cell, y.tanh(), None, True, self.start(h))[1]
            ).sin()

        return one_by_one(self, loss, len(ids))


def make_private(model, **options):
    data = TensorDataset(torch.randint(7, (24, STEPS)), torch.randint(1, STEPS + 1, (24,)))
    return PrivacyEngine().make_private(
        module=prepare(model),
        optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1),
        data_loader=DataLoader(data, 2),
        **{"noise_multiplier": 0.0, "max_grad_norm": 1.0, **options},
    )


def test_poisson_sampling_follows_a_loop_of_clipped_steps():
    plain = copy.deepcopy(model := Stacked().double())
    private, optimiser, loader = make_private(model)
    sizes = set()
    for ids, lengths in itertools.chain(loader, loader):
        sizes.add(len(ids))
        plain.load_state_dict(model.state_dict())
        totals = clipped_sum(plain.expected(ids, lengths)) if len(ids) else itertools.repeat(0)
        optimiser.zero_grad()
        private(ids, lengths).mean().backward()
        optimiser.step()
        after = [p - 0.05 * total for p, total in zip(plain.parameters(), totals, strict=False)]
        assert_matches(list(model.parameters()), after)
    assert {0, 1, 2, 3} <= sizes


def test_ghost_clipping():
    class Identity(nn.Module):
        reduction = "mean"

        def forward(self, losses, _):
            return losses

    model = Stacked().double()
    model.table.requires_grad_(False)  # Opacus takes an embedding's norms in float32.
    ids, lengths = torch.randint(7, (3, STEPS)), torch.tensor([2, 4, 1])
    expected = [total / 2 for total in clipped_sum(model.expected(ids, lengths))]
    private, optimiser, criterion, _ = make_private(
        model, grad_sample_mode="ghost", criterion=Identity()
    )
    criterion(private(ids, lengths), None).backward()
    optimiser.step()
    assert_matches([p.grad for p in model.parameters() if p.requires_grad], expected)


def test_an_empty_batch_gets_its_noise_whatever_the_cell():
    layer = bs.nn.Recurrence(Custom(lambda _, h: h.view(len(h), -1)), True, compile=True).double()
    private, optimiser, _ = make_private(layer, noise_multiplier=1.0)
    output, state = private(inputs(0, STEPS, 3))
    assert (output.shape, state.shape) == ((0, STEPS, 3), (0, 3))
    state.mean().backward()
    optimiser.step()
    assert all(p.grad.isfinite().all() and p.grad.all() for p in layer.parameters())


@slow_path  # for the single step
def test_chunks_of_a_stateful():
    plain = copy.deepcopy(cell := Reader().double())
    model = prepare(bs.nn.Stateful(bs.nn.Recurrence(cell, compile=True), detach=False))
    private = GradSampleModule(model, batch_first=False, loss_reduction="sum")
    ids, reset = torch.randint(7, (5, 3)), torch.eye(5, 3, dtype=torch.bool).roll(1, 0)
    chunks = private(ids[:2], reset=reset[:2]), private(ids[2:4], reset=reset[2:4])
    loss_of((chunks, model.step(ids[4]))).backward()
    expected = one_by_one(plain, lambda i: loss_of(by_hand(plain, ids[:, i], reset[:, i])[0]), 3)
    assert_matches(grad_samples(model), expected)
    with pytest.raises(ValueError, match=r"bs\.reset\(model\)"):
        private(ids)


class Around(nn.Module):
    def __init__(self, run, cell=None):
        super().__init__()
        self.rnn = bs.nn.Recurrence(cell or Custom(), True, compile=True)
        self.head, self.run = nn.Linear(3, 3), run

    def forward(self, x):
        return self.run(self, x)


def tied(model):
    model.head.weight = model.rnn.cell.linear.weight


def with_two_parents(model):
    model.others = nn.ModuleList([model.rnn])


def with_a_shared_cell(model):
    model.rnn = nn.ModuleList([model.rnn, bs.nn.Recurrence(model.rnn.cell, True, compile=True)])
    model.run = lambda m, x: m.head(m.rnn[1](m.rnn[0](x)[0])[0])


def checkpointed(model):
    model.run = lambda m, x: m.head(checkpoint(m.rnn, x, use_reentrant=False)[0])


@pytest.mark.parametrize("change", [tied, with_two_parents, with_a_shared_cell, checkpointed])
def test_each_use_counts_once(change):
    model, x = Around(lambda m, x: m.head(m.rnn(x)[0])).double(), inputs(4, STEPS, 3)
    change(model)
    expected = one_by_one(model, lambda i: loss_of(model(x[i])), 4)
    loss_of(GradSampleModule(prepare(model), loss_reduction="sum")(x)).backward()
    assert_matches(grad_samples(model), expected)


def remember(cell, h):
    cell.total = cell.total + h.detach().sum(0)
    return h


def assert_refused(model, x, reason):
    private = GradSampleModule(prepare(model.double()))
    with pytest.raises(ValueError, match=reason):
        loss_of(private(x)).backward()
    assert all(p.grad is None and p.grad_sample is None for p in model.parameters())


@slow_path
@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _, h: h - h.mean(0), "mixes its rows"),
        (lambda _, h: h + h.detach().roll(1, 0), "mixes its rows"),
        (lambda _, h: h[[0, 2, 1, 3]], "mixes its rows"),
        (lambda _, h: h / 2 if h.max() > 1 else h, "torch.where"),
        (remember, "outside its state"),
        (lambda cell, h: h + cell.total.add_(h.detach().sum(0)), "outlasts the step"),
    ],
    ids=["mean", "detached", "inner rows", "branch", "attribute", "in place"],
)
def test_a_cell_that_couples_samples_is_refused(change, reason, compile):
    cell = Custom(change)
    assert_refused(bs.nn.Recurrence(cell, True, compile=compile), inputs(4, STEPS, 3), reason)
    assert not cell.total.any()


@slow_path
def test_a_first_step_that_couples_samples_is_refused():
    class Centred(Custom):
        def forward(self, x, h):
            return super().forward(x, x - x.mean(0) if h is None else h)

    layer = bs.nn.Recurrence(Centred(), True, compile=True)
    assert_refused(layer, inputs(4, STEPS, 3), "mixes its rows")


@slow_path
def test_a_state_without_rows_is_refused():
    class Pooling(Custom):
        def forward(self, x, mean):
            return self.linear(x if mean is None else x - mean), x.mean(0)

    layer = bs.nn.Recurrence(Pooling(), True, compile=True)
    assert_refused(layer, inputs(4, STEPS, 3), "a row for each sample")


@slow_path
@pytest.mark.parametrize(
    ("run", "in_cell", "reason"),
    [
        (lambda m, x: m.rnn.cell.linear(m.rnn(x)[0]), None, "outside its Recurrence"),
        (lambda m, x: m.rnn(x, m.rnn.cell.linear.bias.expand(4, 3)), None, "linear.bias is used"),
        (lambda m, x: m.rnn(x), lambda m, h: m.head(h), "A cell calls head"),
        (lambda m, x: m.rnn(x), lambda m, h: F.linear(h, m.head.weight), "neither its parameter"),
        (lambda m, x: m.head(m.rnn(x.flip(0))[0].flip(0)), None, "reaches other rows"),
    ],
)
def test_what_opacus_would_miscount_is_refused(run, in_cell, reason):
    model = Around(run, Custom(lambda _, h: in_cell(model, h)) if in_cell else None)
    assert_refused(model, inputs(4, STEPS, 3), reason)


def test_a_compiled_function_may_not_call_a_hooked_module():
    model = Around(lambda m, x: m.rnn(x), lambda x, h: (model.head(x), x))
    assert_refused(model, inputs(4, STEPS, 3), "A cell calls head")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: manual()["LRU"](3, 2), r"cell\.B .* half the variance.*bs\.record"),
        (lambda: nn.BatchNorm1d(3), "cell.running_mean is one"),
        (lambda: nn.Embedding(7, 3, scale_grad_by_freq=True), "Leave those options out"),
    ],
)
def test_prepare_refuses_and_changes_nothing(build, reason):
    model = nn.ModuleList([bs.nn.Recurrence(Custom()), bs.nn.Recurrence(build())])
    with pytest.raises(ValueError, match=reason):
        prepare(model)
    assert type(model[0]) is bs.nn.Recurrence


def test_a_layer_that_was_not_prepared_is_refused():
    with pytest.raises(ValueError, match=r"prepare\(model\)"):
        GradSampleModule(bs.nn.Recurrence(Custom(), compile=True))(torch.randn(STEPS, 4, 3))


def test_names_evaluation_and_the_way_back():
    layer, x = bs.nn.Recurrence(AroundBuiltIn(), True).double(), inputs(3, STEPS, 3)
    keys, expected = list(layer.state_dict()), tree_map(torch.Tensor.detach, layer(x))
    private, _, _ = make_private(prepare(layer))
    assert list(layer.state_dict()) == keys
    loss_of(private(x)).backward()
    with torch.no_grad():
        assert_matches(private.eval()(x), expected)
    layer = pickle.loads(pickle.dumps(restore(private.to_standard_module())))
    assert type(layer) is bs.nn.Recurrence
    assert_matches(layer.train()(x), expected)
