"""Mode x cell x setting x back end x device, each against the float64 loop."""

import itertools
from collections import defaultdict

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.rnn import pack_padded_sequence

from tests.modes import MODES
from tests.oracle import CELLS, as_hx, assert_matches, flatten, loop, make_layer, random_state
from tests.problems import SETTINGS, Problem, compare, make_problem

pytestmark = pytest.mark.usefixtures("few_programs")

KNOWN = defaultdict(dict)  # The back ends share the oracle's results.


def table():
    """Triton's slow interpreter takes each mode and cell in one of the settings, by turns."""
    for names in itertools.product(*map(enumerate, (MODES, CELLS, SETTINGS))):
        places, values = zip(*names, strict=True)
        is_interpreted = sum(places) % len(SETTINGS) == 0
        yield pytest.param(*values, marks=() if is_interpreted else pytest.mark.many_launches)


@pytest.mark.quick_cases(3 * len(MODES))
@pytest.mark.parametrize(("mode", "cell", "setting"), list(table()))
def test_mode(mode, cell, setting, backend, device):
    compare(mode, make_problem(cell, setting, device), KNOWN[cell, setting, device])


@pytest.mark.parametrize(
    "mode",
    ["backward", "double_backward", "vmap_weights", "per_sample_gradients", "jacrev", "jacfwd"],
)
@pytest.mark.parametrize("cell", CELLS)
def test_mode_on_packed_input(mode, cell, backend, device):
    layer = make_layer(cell, 2, 3, bidirectional=True, device=device)
    lengths = torch.tensor([2, 4, 1])
    x = torch.randn(4, 3, 2, dtype=torch.float64, device=device)
    order = pack_padded_sequence(torch.arange(12, device=device).view(4, 3), lengths, False, False)

    def ours(x, w):
        packed = order._replace(data=x.reshape(12, 2)[order.data])
        output, h, *_ = flatten(func.functional_call(layer, {"weight_hh_l0_reverse": w}, (packed,)))
        return torch.cat([output.reshape(-1), h.reshape(-1)])

    def oracle(x, w):
        parameters = dict(layer.named_parameters(), weight_hh_l0_reverse=w)
        output, h, *_ = loop(layer, x, lengths=lengths.to(device), parameters=parameters)
        return torch.cat([output.flatten(0, 1)[order.data].reshape(-1), h.reshape(-1)])

    compare(mode, Problem(ours, oracle, x, layer.weight_hh_l0_reverse.detach()))


@pytest.mark.quick_cases(2)
@pytest.mark.many_launches
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("cell", CELLS)
def test_finite_differences(cell, setting, backend, device):
    ours, _, x, w = make_problem(cell, setting, device)
    inputs = x.requires_grad_(), w.requires_grad_()
    options = {"check_batched_grad": True, "fast_mode": setting == "stack"}
    assert gradcheck(
        ours, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options
    )
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("cell", ["relu", "gru", "projected"])
def test_one_argument_at_a_time(cell, backend, device):
    """Absent tangents and cotangents, and shared operands, take paths of their own in the rules."""
    layer = make_layer(cell, 2, 3, device=device)
    values = {name: parameter.detach() for name, parameter in layer.named_parameters()}
    values |= zip(("h", "c"), random_state(layer, 2), strict=False)
    values["x"] = torch.randn(3, 2, 2, dtype=torch.float64, device=device)

    def ours(x, states, parameters):
        return flatten(func.functional_call(layer, parameters, (x, as_hx(states))))

    def oracle(x, states, parameters):
        return loop(layer, x, states, parameters=parameters)

    def derivatives(run, inner, outer, output):
        def f(a, b):
            given = dict(values)
            given[inner] = given[inner] * a
            given[outer] = given[outer] * b
            states = [given.pop(name) for name in "hc" if name in given]
            return run(given.pop("x"), states, given)[output].sum()

        one = values["x"].new_ones(())
        orders = itertools.product([func.jacrev, func.jacfwd], repeat=2)
        results = [second(first(f, 0), 1)(one, one) for first, second in orders]
        return results, func.vmap(func.grad(f, 1), (0, None))(torch.stack([one, -one]), one)

    outputs = itertools.cycle(range(2 + (layer.mode == "LSTM")))
    names = [name for name in values if name != "bias_ih_l0"]
    for (inner, outer), output in zip(itertools.product(names, names), outputs, strict=False):
        case = inner, outer, output
        assert_matches(derivatives(ours, *case), derivatives(oracle, *case))


@pytest.mark.parametrize("cell", CELLS)
def test_per_sample_gradients_with_mapped_lengths_resets_and_states(cell, backend, device):
    layer = make_layer(cell, 2, 3, num_layers=2, device=device)
    parameters = dict(layer.named_parameters())
    x = torch.randn(4, 3, 2, dtype=torch.float64, device=device)
    lengths = torch.tensor([4, 0, 2], device=device)
    reset = torch.rand(4, 3, device=device) < 0.4
    states = random_state(layer, 3)

    def loss(parameters, x, states, length, reset):
        options = {"lengths": length, "reset": reset}
        results = flatten(func.functional_call(layer, parameters, (x, as_hx(states)), options))
        return sum(result.sin().sum() for result in results)

    actual = func.vmap(func.grad(loss), (None, 1, 1, 0, 1))(parameters, x, states, lengths, reset)
    losses = sum(r.sin().sum((0, 2)) for r in loop(layer, x, states, lengths, reset))
    for row in range(3):
        expected = torch.autograd.grad(losses[row], list(parameters.values()), retain_graph=True)
        assert_matches([gradient[row] for gradient in actual.values()], list(expected))


def test_vmap_over_lengths_alone(backend, device):
    layer = make_layer("lstm", 2, 3, bidirectional=True, device=device)
    x = torch.randn(4, 2, 2, dtype=torch.float64, device=device)
    lengths = torch.tensor([[4, 1, 0], [2, 3, 4]], device=device)
    actual = func.vmap(lambda n: flatten(layer(x, lengths=n)), 1)(lengths)
    assert_matches(actual, func.vmap(lambda n: loop(layer, x, lengths=n), 1)(lengths))


@pytest.mark.parametrize(
    "mode", ["backward", "double_backward", "jvp", "is_grads_batched", "jacrev"]
)
def test_mode_with_dropout_in_training(mode, backend, device):
    layer = make_layer("lstm", 2, 3, num_layers=2, dropout=0.5, device=device)
    first, second = make_layer("lstm", 2, 3, device=device), make_layer("lstm", 3, 3, device=device)
    state = layer.state_dict()
    first.load_state_dict({name: state[name] for name in first.state_dict()})
    second.load_state_dict({name: state[name[:-1] + "1"] for name in second.state_dict()})

    def ours(x, w):
        return func.functional_call(layer, {"weight_hh_l0": w}, x)[0]

    def oracle(x, w):
        below = loop(first, x, parameters=dict(first.named_parameters(), weight_hh_l0=w))[0]
        return loop(second, torch.nn.functional.dropout(below, 0.5))[0]

    x = torch.randn(3, 2, 2, dtype=torch.float64, device=device)
    compare(mode, Problem(ours, oracle, x, state["weight_hh_l0"]))
