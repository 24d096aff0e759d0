"""The layers under `torch.compile` and the other tracers."""

import dataclasses

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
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
from tests.problems import SETTINGS, make_problem


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def recording_backend(graphs):
    def keep(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return keep


def assert_same_with_gradients(actual, expected, inputs):
    assert_matches(actual, expected)
    assert_matches(gradients(actual, inputs), gradients(expected, inputs))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("cell", CELLS)
def test_backward_of_compiled(cell, setting, device):
    ours, oracle, x, w = make_problem(cell, setting, device)
    assert_matches(MODES["backward"](compiled(ours), x, w), MODES["backward"](oracle, x, w))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "compiler"),
    [("tanh", "aot_eager"), ("gru", "aot_eager"), ("projected", "aot_eager"), ("lstm", "inductor")],
)
def test_one_graph_serves_every_batch_and_length(cell, compiler, device):
    layer = make_layer(cell, 2, 3, num_layers=2, bidirectional=True, device=device)
    run = compiled(layer, dynamic=True, backend=compiler)
    for call, (steps, batch) in enumerate([(5, 7), (9, 4), (4, 4), (300, 8)]):
        x, states = sequence(device, steps, batch), random_state(layer, batch)
        lengths = torch.randint(steps + 1, (batch,), device=device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            actual = flatten(run(x, as_hx(states), lengths=lengths))
        expected = loop(layer, x, states, lengths)
        assert_same_with_gradients(actual, expected, [x, *layer.parameters()])


def test_graph_does_not_grow_with_the_length(device):
    layer, graphs = make_layer("lstm", 2, 3, device=device), []
    run = compiled(layer, backend=recording_backend(graphs), dynamic=False)
    for steps in 4, 400:
        run(sequence(device, steps, 2))
    short, long = (len(graph.graph.nodes) for graph in graphs)
    assert short == long


TRANSFORMS = {
    "vmap(grad)": lambda loss: lambda x, w: func.vmap(func.grad(loss, 1), (0, None))(x[None], w),
    "ensemble": lambda loss: lambda x, w: func.vmap(loss, (None, 0))(x, torch.stack([w, -w])),
    "jacrev": lambda loss: func.jacrev(loss, (0, 1)),
    "jacfwd": lambda loss: func.jacfwd(loss, 1),
    "hessian": func.hessian,
    "checkpoint": lambda loss: (
        lambda x, w: torch.utils.checkpoint.checkpoint(loss, x, w, use_reentrant=False)
    ),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("cell", "setting"), [("gru", "reset"), ("projected", "plain")])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_compiled_transform(transform, cell, setting, device):
    ours, oracle, x, w = make_problem(cell, setting, device)
    actual, expected = (
        TRANSFORMS[transform](lambda x, w, f=f: f(x, w).sin().sum()) for f in (ours, oracle)
    )
    inputs = [x.requires_grad_(), w.requires_grad_()]
    leaves = torch.utils._pytree.tree_leaves
    assert_same_with_gradients(leaves(compiled(actual)(x, w)), leaves(expected(x, w)), inputs)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own look at its input
@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_packed_input(enforce_sorted, device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 4, 3)
    lengths = torch.tensor([4, 2, 1] if enforce_sorted else [2, 4, 1])
    output, h = compiled(layer)(pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted))
    expected = loop(layer, x, lengths=lengths.to(device))
    assert_same_with_gradients([pad_packed_sequence(output)[0], h], expected, [x])


def test_inference(device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device, 4, 2)
    with torch.inference_mode():
        assert_matches(flatten(compiled(layer)(x)), loop(layer, x))


def test_autocast_leaves_the_backward_pass_in_float32(device):
    layer = make_layer("lstm", 2, 3, device=device, dtype=torch.float32)
    x = torch.randn(4, 2, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16), bs.backend("reference"):
        results = [flatten(run(x)) for run in (compiled(layer), layer)]
    assert_matches(*(gradients(result, layer.parameters()) for result in results), 1e-6)


def test_lengths_are_still_checked(device):
    run = compiled(make_layer("gru", 2, 3, device=device))
    with pytest.raises(ValueError, match="lengths holds 6"):
        run(sequence(device, 4, 2), lengths=torch.tensor([6, 2]))


@pytest.mark.cpu_only
def test_back_end_is_not_frozen_into_the_graph(device):
    layer, graphs = make_layer("gru", 2, 3), []
    run = compiled(layer, backend=recording_backend(graphs))
    for name in "cpu", "reference":
        with bs.backend(name):
            run(sequence(device, 4, 2))
        assert repr(name) in graphs[-1].code


@pytest.mark.parametrize("is_frozen", [False, True])
def test_double_backward_of_compiled_is_refused(is_frozen, device):
    layer = make_layer("lstm", 2, 3, device=device).requires_grad_(not is_frozen)
    x = sequence(device, 4, 2)

    def total(x):
        return layer(2 * x)[0].sum()

    with pytest.raises(RuntimeError, match="would lose terms"):
        torch.autograd.grad(compiled(total)(x), x, create_graph=True)
    expected = torch.autograd.grad(loop(layer, 2 * x)[0].sum(), x, create_graph=True)
    assert_matches(torch.autograd.grad(compiled(total)(x), x, retain_graph=True), expected)
    assert_same_with_gradients([compiled(func.grad(total))(x)], list(expected), [x])


def test_checkpoint_around_a_compiled_transform(device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 4, 2)
    slope = compiled(func.grad(lambda x: layer(x)[0].sum()))
    expected = torch.autograd.grad(loop(layer, x)[0].sum(), x, create_graph=True)
    checkpoint(slope, x, use_reentrant=True).square().sum().backward()
    assert_matches(x.grad, torch.autograd.grad(expected[0].square().sum(), x)[0])


def test_tangents_through_compiled_are_refused(device):
    layer = make_layer("lstm", 2, 3, device=device).requires_grad_(False)
    x = sequence(device, 4, 2).detach()
    run = compiled(lambda x: layer(x)[0])
    run(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="would drop the tangents"):
        run(forward_ad.make_dual(x, x))
    actual = compiled(lambda x: func.jvp(lambda x: layer(x)[0], (x,), (x,)))(x)
    assert_matches(actual, func.jvp(lambda x: loop(layer, x)[0], (x,), (x,)))


@pytest.fixture
def own_cell(device):
    """A function of `x` through a `Recurrence`, and the same in plain torch."""
    weight = sequence(device, 2, 1)[:, 0].detach()

    def cell(x, h):
        h = torch.tanh(x if h is None else x + h @ weight)
        return h, h

    layer = bs.nn.Recurrence(cell)
    return lambda x: layer(x)[1].sum(), lambda x: cell(x[1], cell(x[0], None)[1])[1].sum()


def test_terms_that_a_compiled_own_cell_would_drop_are_refused(own_cell, device):
    (total, plain), x = own_cell, sequence(device, 2, 2)
    run = compiled(total)
    with pytest.raises(RuntimeError, match="would lose terms"):
        torch.autograd.grad(run(x), x, create_graph=True)
    assert_same_with_gradients([run(x)], [plain(x)], [x])
    run(x := x.detach())
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="would drop the tangents"):
        run(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_compiled_second_derivatives_of_an_own_cell(inner, own_cell, device):
    actual, expected = (func.jacfwd(inner(each)) for each in own_cell)
    x = sequence(device, 2, 2).detach()
    assert_matches(compiled(actual)(x), expected(x))


@dataclasses.dataclass
class Scaled:
    h: torch.Tensor

    def __post_init__(self):
        self.scale = 3


def test_compiled_own_cell_keeps_the_attributes_of_its_state(device):
    layer = bs.nn.Recurrence(lambda x, s: (x, Scaled(x if s is None else x + s.scale * s.h)))
    state = compiled(layer)(torch.ones(2, 1, 1, device=device))[1]
    assert (state.h.item(), state.scale) == (4, 3)
