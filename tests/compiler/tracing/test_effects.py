"""A function with side effects runs as the loop, and tracing leaves nothing of itself behind."""

import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import datetime
import functools
import heapq
import itertools
import os
import queue
import random
import secrets
import time
import types

import numba
import numpy as np
import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep import _torch
from backsweep.compiler import Snapshot
from backsweep.compiler.tracing.effects import _reachability

pytestmark = pytest.mark.on_default_device

EFFECTS = {}
COUNT = 0


def effect(reason):
    """Register a maker of `act(u) -> number` and of `look() -> the state that it changes`."""
    return lambda make: EFFECTS.setdefault(make.__name__, (make, reason))


@effect("changes count")
def nonlocal_counter():
    count = 0

    def act(u):
        nonlocal count
        count += 1
        return 2.0 if count > 10 else 1.0

    return act, lambda: count


@effect("changes COUNT")
def global_counter():
    globals()["COUNT"] = 0

    def act(u):
        global COUNT
        COUNT += 1
        return 1.0

    return act, lambda: COUNT


@effect("changes Counter.calls")
def class_attribute():
    class Counter:
        calls = 0

        def __call__(self, u):
            type(self).calls += 1
            return 1.0

    return Counter(), lambda: Counter.calls


@effect("changes Keeper.last")
def kept_tensor():
    class Keeper(nn.Module):
        last = None

        def forward(self, u):
            self.last = u.detach()
            return 1.0

    keeper = Keeper()
    return keeper, lambda: keeper.last


@effect("changes Clock.time")
def buffer_that_is_replaced():
    class Clock(nn.Module):
        def forward(self, u):
            self.time = self.time + 1
            return 1.0

    (clock := Clock()).register_buffer("time", torch.zeros(()))
    return clock, lambda: clock.time


@effect("changes Stats.calls")
def slots_behind_a_property():
    @dataclasses.dataclass(slots=True)
    class Stats:
        calls: int = 0

        @property
        def next(self):
            self.calls += 1
            return 1 / self.calls

    model = types.SimpleNamespace(parts={"stats": [Stats()]})
    return lambda u: model.parts["stats"][0].next, lambda: model.parts["stats"][0].calls


@effect("changes")
def hook_that_collects():
    layer, kept = nn.Sequential(nn.Identity()), []
    layer[0].register_forward_hook(lambda _, __, output: kept.append(output.detach()))
    return lambda u: layer(u).ndim / 2, lambda: kept


@effect("changes")
def bound_method_in_a_partial():
    log = list(range(50_000))
    return functools.partial(lambda add, u: add(len(log)) or 1.0, log.append), lambda: log


@effect("changes")
def containers():
    recent, heap, seen, jobs = collections.deque(maxlen=3), [], set(), queue.Queue()
    counts, order = collections.Counter(), collections.OrderedDict(a=0, b=1)

    def act(u):
        counts["calls"] += 1
        recent.append(n := counts["calls"]), heapq.heappush(heap, -n), seen.add(n), jobs.put(n)
        order.move_to_end(next(iter(order)))
        return 1.0

    return act, lambda: [*recent, *heap, *sorted(seen), *jobs.queue, *order.values()]


@effect("changes noise")
def large_list_that_is_used_up():
    noise = [1 / n for n in range(1, 2000)]
    return lambda u: noise.pop(0), lambda: noise


@effect("changes array")
def large_array():
    array = np.zeros(200_000)

    def act(u):
        array[100_000] += 1
        return 1.0

    return act, lambda: array


@effect("changes")
def stateful_layer():
    layer = bs.nn.Stateful(bs.nn.GRU(2, 2, device="cpu"))
    return lambda u: layer(torch.ones(1, 1, 2, device="cpu")).ndim, lambda: layer.state


@effect("random numbers from")
def generator_for_each_sample():
    sources = [random.Random(seed) for seed in range(150)]

    def act(u):
        return sum(each.random() for each in sources) / 100

    return act, lambda: act(None)


@effect("advance counter, an iterator")
def iterator():
    counter = itertools.count(1)
    return lambda u: 1 / next(counter), lambda: next(counter)


@effect("advance .*generator")
def generator():
    draw = (1 / n for n in itertools.count(1)).__next__
    return lambda u: draw(), draw


@effect("random numbers from random")
def teacher_forcing():
    return lambda u: 1.0 if random.random() < 0.9 else 0.5, lambda: 0


@effect("random numbers from numpy.random")
def numpys_global_generator():
    return lambda u: np.random.normal(), lambda: 0  # noqa: NPY002


@effect("random numbers from")
def own_generators():
    sources = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    draws = [each.random for each in sources]
    return lambda u: sum(draw() for draw in draws), lambda: [each.random() for each in sources]


@effect("spawned generator")
def generator_spawned_in_each_call():
    parent = np.random.default_rng(0)
    return lambda u: parent.spawn(1)[0].random(), lambda: parent.spawn(1)[0].random()


@effect("no seed")
def generator_made_in_each_call():
    return lambda u: 1.0 + (np.random.default_rng().random() > 1), lambda: 0


@effect("random numbers, in rand")
def torchs_generators():
    own = torch.Generator(torch.get_default_device()).manual_seed(0)
    return lambda u: torch.rand((), generator=own).item() + torch.rand(()).item(), own.get_state


@effect("outlives the call, by add_")
def tensor_changed_in_place():
    count = torch.zeros(())
    return lambda u: count.add_(1).item(), lambda: count


@effect(r"sets the \.data")
def tensor_given_new_data():
    count = torch.zeros(())

    def act(u):
        count.data = count + 1
        return 1.0

    return act, lambda: count


@effect("outlives the call")
def running_statistics():
    mean, variance, data = torch.zeros(2), torch.ones(2), torch.randn(4, 2)
    return (
        lambda u: nn.functional.batch_norm(data, mean, variance, training=True).ndim,
        lambda: mean,
    )


@effect("set a context variable")
def context_variable():
    calls = contextvars.ContextVar("calls", default=0)
    return lambda u: calls.set(calls.get() + 1) and 1.0, calls.get


@effect("changes weight.calls")
def attribute_of_a_parameter():
    layer = nn.Linear(1, 1)

    def act(u):
        layer.weight.calls = getattr(layer.weight, "calls", 0) + 1
        return 1.0

    return act, lambda: layer.weight.calls


@effect("through NumPy")
def tensor_changed_through_numpy():
    count = torch.zeros(1, device="cpu")

    def act(u):
        count.numpy()[0] += 1
        return 1.0

    return act, lambda: count


@effect("too many objects")
def middle_of_a_long_list():
    counts = [[0] for _ in range(_reachability.MOST_ITEMS + 1)]

    def act(u):
        counts[9_000][0] += 1
        return 1.0

    return act, lambda: counts[9_000]


@effect("changes Ticker.calls")
def object_among_records_that_are_only_read():
    class Ticker:
        calls = 0

        def tick(self):
            self.calls += 1
            return 1.0

    records = [{"x": Ticker() if n == 150 else n} for n in range(300)]
    return lambda u: records[150]["x"].tick(), lambda: records[150]["x"].calls


def run_cell(act, compile):
    def cell(x, h):
        h = x * act(x if h is None else h)
        return h, h

    return bs.nn.Recurrence(cell, compile=compile)(torch.ones(12, 3, 2))[0]


def run_solve(act, compile, part="f"):
    def scale(name, u):
        return act(u) if name == part else 1.0

    callback = bs.ode.DiscreteCallback(
        lambda t, u: t * scale("condition", u) > 0.4, lambda t, u: u * scale("affect", u)
    )
    options = {"solver": bs.ode.Euler(0.25), "callbacks": callback, "compile": compile}
    return bs.ode.solve(lambda t, u: u * scale("f", u), torch.ones(1, 2), (0, 1), **options).ys


RUNS = {
    "cell": run_cell,
    "field": run_solve,
    "condition": functools.partial(run_solve, part="condition"),
    "affect": functools.partial(run_solve, part="affect"),
}


def outcome(make, run, compile):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
    act, look = make()
    results = [run(act, compile) for _ in range(2)]
    return results, look(), random.random(), np.random.rand(), torch.rand(())  # noqa: NPY002


def assert_equal(found, expected):
    is_long = isinstance(found[1], list) and len(found[1]) > 500
    pairs = ([x[0], np.array(x[1]) if is_long else x[1], *x[2:]] for x in (found, expected))
    torch.testing.assert_close(*pairs, rtol=0, atol=0)


# These change the result from call to call, so a solve has no right value for them.
UNREPEATABLE = [
    "nonlocal_counter",
    "slots_behind_a_property",
    "large_list_that_is_used_up",
    "iterator",
    "generator",
    "tensor_changed_in_place",
    "generator_spawned_in_each_call",
]


@pytest.mark.parametrize(
    ("name", "where"),
    [
        *itertools.product(EFFECTS, ["cell"]),
        *((name, "field") for name in EFFECTS if name not in UNREPEATABLE),
        *itertools.product(
            ["global_counter", "hook_that_collects", "teacher_forcing"], ["condition", "affect"]
        ),
    ],
)
def test_effect_gives_what_the_loop_gives(name, where):
    make, reason = EFFECTS[name]
    RUNS[where](lambda u: 1.0, True)  # It leaves a recording, whose guards the next call checks.
    with pytest.warns(bs.SlowPathWarning, match=reason) as caught:
        found = outcome(make, RUNS[where], True)
    assert len(caught) == 2
    assert_equal(found, outcome(make, RUNS[where], False))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("where", ["field", "affect"])
@pytest.mark.parametrize("name", UNREPEATABLE)
def test_solve_refuses_a_result_that_depends_on_earlier_calls(name, where, compile):
    act, _ = EFFECTS[name][0]()
    for _ in range(8):  # The counter changes its result after ten calls.
        act(None)
    with pytest.raises(ValueError, match="gave another result for the same t and u"):
        RUNS[where](act, compile)


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda: time.perf_counter(), "clock"),
        (time.time, "clock"),
        (lambda: datetime.datetime.now(), "clock"),
        (lambda: os.urandom(1), "entropy"),
        (lambda: secrets.randbelow(2), "entropy"),
    ],
)
def test_clock_and_entropy_are_read_at_each_step(read, reason):
    with pytest.warns(bs.SlowPathWarning, match=reason):
        found = run_cell(lambda u: 2.0 if read() is not None else 0.0, True)
    assert torch.equal(found, torch.full((12, 3, 2), 2.0))


def test_counter_in_the_environment(monkeypatch):
    def act(u):
        os.environ["CALLS"] = str(int(os.environ["CALLS"]) + 1)
        return float(os.environ["CALLS"])

    results = []
    for compile in False, True:
        monkeypatch.setenv("CALLS", "0")
        with pytest.warns(bs.SlowPathWarning) if compile else contextlib.nullcontext():
            results.append(run_cell(act, compile))
    assert torch.equal(*results)
    assert os.environ["CALLS"] == "12"


def coin_of_numba(tmp_path):
    numba.njit(lambda: np.random.seed(0))()  # noqa: NPY002
    toss = numba.njit(lambda: np.random.random())  # noqa: NPY002
    return lambda u: 1.0 + (toss() < 0.5)


def coin_of_ctypes(tmp_path):
    toss = ctypes.CFUNCTYPE(ctypes.c_double)(random.Random(0).random)
    return lambda u: 1.0 + (toss() < 0.5)


def counter_in_a_path(tmp_path):
    (path := tmp_path / "calls").write_text("")
    return lambda u: float(path.write_text(path.read_text() + "x"))


def counter_in_a_file(tmp_path):
    (path := tmp_path / "calls").write_text("")
    name = str(path)

    def act(u):
        with open(name, "a") as file:  # noqa: PTH123
            return float(file.write("x") + file.tell())

    return act


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (coin_of_numba, "toss, native code"),
        (coin_of_ctypes, "toss, native code"),
        (counter_in_a_path, "a file"),
        (counter_in_a_file, "a file"),
    ],
)
def test_state_outside_python(make, reason, tmp_path):
    expected = run_cell(make(tmp_path), False)
    with pytest.warns(bs.SlowPathWarning, match=reason):
        assert torch.equal(run_cell(make(tmp_path), True), expected)
    assert len(expected.unique()) > 1


def test_branch_on_requires_grad():
    with pytest.warns(bs.SlowPathWarning, match=r"reads \.requires_grad"):
        found = run_cell(lambda u: 2.0 if u.requires_grad else 3.0, True)
    assert torch.equal(found, torch.full((12, 3, 2), 3.0))


def test_branch_on_the_identity_of_the_state():
    model = types.SimpleNamespace(first=torch.zeros(1, 1))

    def cell(x, h):
        h = h + (10 if h is model.first else x)
        return h, h

    with pytest.warns(bs.SlowPathWarning, match="is first, by identity"):
        found = bs.nn.Recurrence(cell, compile=True)(torch.ones(3, 1, 1), model.first)[0]
    assert found.flatten().tolist() == [10, 11, 12]


def test_reading_a_context_variable_or_a_tensors_attribute_still_compiles():
    scale, weight = contextvars.ContextVar("scale", default=2.0), torch.ones(())
    weight.gain = 3.0
    found = run_cell(lambda u: scale.get() * weight.gain, True)  # A warning would be an error.
    assert torch.equal(found, torch.full((12, 3, 2), 6.0))


def test_global_hook():
    def make():
        kept.clear()
        return lambda u: layer(u).ndim / 2, lambda: list(kept)

    layer, kept = nn.Identity(), []

    def hook(module, _, output):
        if module is layer:
            kept.append(output)

    with nn.modules.module.register_module_forward_hook(hook):
        with pytest.warns(bs.SlowPathWarning, match="changes kept"):
            found = outcome(make, run_cell, True)
        assert_equal(found, outcome(make, run_cell, False))


@pytest.mark.parametrize("compile", [False, True])
def test_affect_that_sets_what_the_field_reads(compile):
    model = types.SimpleNamespace(rate=1.0)

    def affect(t, u):
        model.rate = 2.0
        return u

    options = {"callbacks": bs.ode.PresetTimeCallback([0.5], affect), "compile": compile}
    with pytest.raises(ValueError, match=r"after a change to SimpleNamespace\.rate"):
        bs.ode.solve(lambda t, u: -model.rate * u, torch.ones(2), (0, 1), **options)
    assert model.rate == 1


def test_counter_that_stops_is_not_taken_for_a_cache():
    def make():
        calls = []
        return lambda u: 1.0 if len(calls) > 1 else calls.append(0) or 2.0, lambda: calls

    with pytest.warns(bs.SlowPathWarning, match="changes calls"):
        assert_equal(outcome(make, run_cell, True), outcome(make, run_cell, False))


def test_sum_that_grows_by_zeros_keeps_its_gradient():
    def slope(compile):
        model = types.SimpleNamespace(step=torch.zeros((), requires_grad=True), total=0)

        def act(u):
            model.total = model.total + model.step
            return model.total

        return torch.autograd.grad(run_cell(act, compile).sum(), model.step)

    with pytest.warns(bs.SlowPathWarning, match="total"):
        assert slope(True) == slope(False)


def test_first_step_calls_the_cell_as_often_as_the_loop():
    def calls(compile):
        seen, x = [], torch.ones(3, 2, 1)
        layer = bs.nn.Recurrence(lambda x, h: seen.append(h is None) or (x, x), compile=compile)
        layer(x, x[0], reset=torch.tensor([[False, False], [True, False], [False, False]]))
        return seen

    with pytest.warns(bs.SlowPathWarning, match="changes seen"):
        assert calls(True) == calls(False)


class Harmless(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.scale = linear, None
        self.batches = linear.batches = iter(range(10))  # within reach, but not of `forward`

    def forward(self, u):
        if self.scale is None:
            self.scale = u.new_full((2,), 0.5)
        self.shapes = [u.shape]
        return self.linear(u) * self.scale


LINEARS = {
    "lazy": lambda: nn.LazyLinear(2),
    "hook": lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("where", ["cell", "field"])
@pytest.mark.parametrize("name", LINEARS)
def test_caches_and_rewritten_weights_still_compile(name, where):
    def train(compile):
        torch.manual_seed(0)
        model, results = Harmless(LINEARS[name]()), []
        if not compile:
            model(torch.ones(1, 2))
        for _ in range(3):
            loss = RUNS[where](model, compile).sum()  # A warning would be an error.
            results += [loss, *torch.autograd.grad(loss, list(model.parameters()))]
            for each in model.parameters():
                each.data.mul_(0.9)
        return results, model.scale, model.linear.weight, torch.rand(())

    torch.testing.assert_close(train(True), train(False), rtol=1e-4, atol=1e-5)


def test_search_does_not_grow_with_what_a_function_only_sits_beside_or_reads():
    class Model(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.linear, self.samples = nn.Linear(2, 2), [{"x": [n]} for n in range(100 * size)]
            self.encoder = nn.Sequential(*(nn.Tanh() for _ in range(size)))

        def forward(self, x):
            return self.encoder(x)

        def field(self, t, u):
            return self.linear(u) * self.samples[7]["x"][0]

    small, large = (_reachability.ReachableState([Model(size).field]) for size in (2, 200))
    assert len(small.locations) == len(large.locations)
    assert small.module_names == large.module_names


def test_torch_that_hides_its_hooks_runs_the_loop(monkeypatch):
    layer = nn.Tanh()
    handle = layer.register_forward_hook(hook := lambda *_: None)
    assert _torch.forward_hook_tables(vars(layer))[1] == {handle.id: hook}
    assert Snapshot([layer]).changes() == []
    monkeypatch.setattr(_torch, "forward_hook_tables", lambda names: names["moved"])
    with pytest.warns(bs.SlowPathWarning, match="search for its side effects"):
        run_cell(layer, True)
