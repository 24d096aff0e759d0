"""What a compiled cell may use besides arithmetic, and what is refused by name."""

import pytest
import torch
from torch import func, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

import backsweep as bs
from backsweep.compiler.tracing import _trace
from benchmarks.cells import LSTMEquations, manual
from tests.models.cells import leaves, row_by_row
from tests.models.own_cells import CELLS, Cell, Reversal, in_float64
from tests.oracle import assert_matches

pytestmark = pytest.mark.on_default_device


@pytest.fixture
def x(device):
    return torch.randn(5, 3, 2, dtype=torch.float64, device=device, requires_grad=True)


def results(cell, x, compile, *state, **options):
    """Return the output, the state, the gradients, and the random number that comes next."""
    torch.manual_seed(0)
    output, last = bs.nn.Recurrence(cell, compile=compile)(x, *state, **options)
    inputs = [each for each in (x, *getattr(cell, "parameters", list)()) if each.requires_grad]
    gradients = torch.autograd.grad(output.abs().sin().sum(), inputs, materialize_grads=True)
    return [output, *leaves(last), *gradients, torch.rand(())]


def agree(cell, x, *state, **options):
    found, expected = (results(cell, x, c, *state, **options) for c in (True, False))
    assert_matches(found, expected)


def in_a_loop(cell, x, cause):
    with pytest.warns(bs.SlowPathWarning, match=cause):
        agree(cell, x)


@pytest.fixture
def recordings(monkeypatch):
    """Collects the calls that were recorded, and not merely checked against their guards."""
    calls, record = [], _trace.record
    monkeypatch.setattr(_trace, "record", lambda *call: calls.append(call) or record(*call))
    return calls


DRAWS = {
    "dropout": lambda h: F.dropout(h, 0.3) + F.dropout1d(h.view(-1, 2, 2), 0.5).flatten(1),
    "like": lambda h: h * torch.rand_like(h) + torch.randn_like(h) + torch.randint_like(h, 2, 5),
    "factories": lambda h: h * torch.randn(len(h), 1, dtype=h.dtype) + torch.rand(h.shape),
    "of_values": lambda h: h * torch.bernoulli(h.sigmoid()) + torch.normal(h, h.exp()),
    "gumbel": lambda h: F.gumbel_softmax(h, hard=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_draws_are_those_of_the_loop(name, x):
    cell = Cell(lambda _, h: DRAWS[name](h)).double()
    for _ in "recorded", "guarded":
        agree(cell, x, lengths=[5, 2, 3])


def test_dropout_follows_its_rate_and_mode(x, recordings):
    cell = Cell(lambda self, h: self.drop(h), drop=nn.Dropout(0.2)).double()
    for cell.drop.p, cell.drop.training in (0.2, True), (0.7, True), (0.7, False), (0.7, True):
        agree(cell, x)
    recordings.clear()
    agree(cell, x)
    assert not recordings


def test_own_generator_and_a_mask_drawn_once(x):
    generator = torch.Generator(torch.get_default_device())

    def cell(x, state):
        h, mask = state or (torch.zeros_like(x), torch.rand_like(x))
        h = (h * mask + x + torch.randn(x.shape, generator=generator, dtype=x.dtype)).tanh()
        return h, (h, mask)

    found, expected = (generator.manual_seed(1) and results(cell, x, c) for c in (True, False))
    assert_matches(found, expected)


def test_a_random_start_is_drawn_again_at_each_reset(x):
    def cell(x, h):
        h = torch.rand_like(x) if h is None else h
        return h + 0 * x, h

    reset = torch.ones(5, 3, dtype=torch.bool)
    assert bs.nn.Recurrence(cell, compile=True)(x, reset=reset)[0].unique().numel() == x.numel()


@pytest.mark.parametrize(("randomness", "count"), [("same", 1), ("different", 4)])
def test_draws_under_vmap(randomness, count, x):
    layer = bs.nn.Recurrence(Cell(lambda _, h: F.dropout(h)).double(), compile=True)
    outputs = func.vmap(lambda x: layer(x)[0], randomness=randomness)(x.expand(4, -1, -1, -1))
    assert len(outputs.unique(dim=0)) == count
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(lambda x: layer(x)[0])(x[None])


def test_a_backward_pass_that_changes_is_never_stale(x, recordings):
    class Scaled(torch.autograd.Function):
        factor = 2.0
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient * Scaled.factor)

    class Negated(Scaled):
        backward = staticmethod(lambda ctx, gradient: -gradient)

    cell = Cell(lambda self, h: h + self.function(h)).double()
    versions = [(Scaled.apply, 2.0), (Scaled.apply, 3.0), (Negated.apply, 3.0)]
    for cell.function, Scaled.factor in [
        *versions,
        (torch.no_grad()(torch.round), 3.0),
        versions[0],
    ]:
        agree(cell, x)
    recordings.clear()
    agree(cell, x)
    assert not recordings


SETTINGS = {"scale": 1.0, "steps": 0}
SLOPE = 1.0


@pytest.fixture
def tunable():
    """Return a cell, and ways to change what the backward pass of its Function reads."""

    class Tuned(torch.autograd.Function):
        factor, table, flips = 2.0, torch.ones(4, dtype=torch.float64), False

        @staticmethod
        def forward(ctx, x, owner):
            ctx.owner, ctx.kept = owner, owner.kept
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            numbers = Tuned.factor * SLOPE * SETTINGS["scale"] * ctx.owner.width * ctx.kept
            slope = ctx.saved_tensors[0].cos() * numbers * Tuned.table.exp()
            return (-gradient if Tuned.flips else gradient) * slope, None

    cell = Cell(lambda self, h: h + Tuned.apply(h, self), width=1.0, kept=1.0).double()
    return cell, {
        "class": lambda: setattr(Tuned, "factor", Tuned.factor + 1),
        "global": lambda: globals().update(SLOPE=-SLOPE),
        "item": lambda: SETTINGS.update(scale=-SETTINGS["scale"]),
        "owner": lambda: setattr(cell, "width", cell.width / 2),
        "tensor": lambda: Tuned.table.data.mul_(0.5),
        "branch": lambda: setattr(Tuned, "flips", not Tuned.flips),
    }


@pytest.mark.parametrize("options", [{}, {"checkpoint": 2}], ids=str)
def test_a_backward_pass_that_changes_after_the_forward_pass_raises(options, tunable, x):
    cell, changes = tunable
    layer = bs.nn.Recurrence(cell, compile=True, **options)
    for change in changes.values():
        for _ in "recorded", "guarded":
            output, _ = layer(x)
            change()
            with pytest.raises(RuntimeError, match=r"Tuned.backward reads has changed.*on ctx"):
                output.sum().backward()
            assert all(each.grad is None for each in (x, *cell.parameters()))
            agree(cell, x)


def test_a_changed_backward_pass_raises_in_other_modes(tunable, x):
    cell, changes = tunable
    layer = bs.nn.Recurrence(cell, compile=True)
    output, pull_back = func.vjp(lambda x: layer(x)[0], x)
    mapped = func.vmap(lambda x: layer(x)[0])(x[None])
    [slope] = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
    with bs.record(layer) as tape:
        losses = layer(x)[0].sum((0, 2))
    changes["class"]()
    for differentiate in (
        lambda: pull_back(output),
        mapped.sum().backward,
        slope.sum().backward,
        lambda: tape.gradients(losses),
    ):
        with pytest.raises(RuntimeError, match="reads has changed"):
            differentiate()


def test_what_a_backward_pass_does_not_read_may_change(tunable, x):
    cell, changes = tunable

    def gradient(compile):
        cell.kept = 1.0
        output, _ = bs.nn.Recurrence(cell, compile=compile)(x)
        cell.kept, SETTINGS["steps"] = 2.0, SETTINGS["steps"] + 1
        changes["global"](), changes["global"]()
        return torch.autograd.grad(output.sum(), x)

    for _ in "recorded", "guarded":
        assert_matches(gradient(True), gradient(False))


@pytest.mark.parametrize("options", [{}, {"checkpoint": 2}], ids=str)
def test_a_backward_pass_that_adds_a_term_of_its_own(options, x):
    """Padding adds no such term, and a second derivative raises."""
    penalised = function_of(
        lambda ctx, g: g + ctx.saved_tensors[0], lambda ctx, h: ctx.save_for_backward(h) or h * 1
    )
    cell, lengths = Cell(lambda _, h: penalised(h)).double(), [5, 2, 3]
    layer, inputs = bs.nn.Recurrence(cell, compile=True, **options), [x, *cell.parameters()]
    found, expected = (
        torch.autograd.grad(each[0].sum(), inputs, create_graph=True)
        for each in (layer(x, lengths=lengths), row_by_row(cell, x, lengths))
    )
    assert_matches(found, expected)
    with pytest.raises(RuntimeError, match="not zero for a gradient of zero"):
        found[0].square().sum().backward()


def test_first_step_with_another_backward_pass(x):
    def cell(x, h):
        scale, h = (1.0, torch.zeros_like(x)) if h is None else (2.0, h)
        h = Scaled.apply(h + x, scale).sin()
        return h, h

    class Scaled(Reversal):
        forward = staticmethod(lambda ctx, x, scale: setattr(ctx, "scale", scale) or x * 1)

    agree(cell, x)


def test_surrogate_gradient_under_torch_func(x):
    """The loop has no such mode without `setup_context`, a vmap rule and a jvp."""
    cell = in_float64(CELLS["LIF"]())
    layer, tangent = bs.nn.Recurrence(cell, compile=True), torch.randn_like(x)
    expected = torch.autograd.functional.jacobian(lambda x: row_by_row(cell, 3 * x)[0], x)
    assert_matches(func.jacrev(lambda x: layer(3 * x)[0])(x), expected)
    found = func.jvp(lambda x: layer(3 * x)[0], (x,), (tangent,))[1]
    assert_matches(found, torch.tensordot(expected, tangent, 3))


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


class Once(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.sin())
    backward = staticmethod(once_differentiable(lambda ctx, g: g * ctx.saved_tensors[0].cos()))


def test_derivatives_that_a_function_lacks_raise(x):
    clipped, once = (Cell(lambda _, h, f=f: f.apply(h)).double() for f in (Clipped, Once))
    agree(clipped, x)
    agree(once, x)
    with pytest.raises(RuntimeError, match="not linear"):
        func.jvp(bs.nn.Recurrence(clipped, compile=True), (x,), (x,))
    output, _ = bs.nn.Recurrence(once, compile=True)(x)
    [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"Once .*once_differentiable"):
        slope.sum().backward()


def function_of(backward, forward=lambda ctx, x: x * 2):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Own", (torch.autograd.Function,), methods).apply


def binarised(h):
    y = h * 1
    y.data = y.data.sign()
    return y


class Optional(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.set_materialize_grads(False) or (x * 1, x * 2))
    backward = staticmethod(lambda ctx, first, second: first if second is None else second)


SEEN = []
OBSTACLES = {
    "multinomial": lambda h: h * torch.multinomial(h.exp(), 1),
    "with the batch as its first axis": lambda h: h * torch.rand(4),
    "a backward pass draws": function_of(lambda ctx, g: g * torch.rand_like(g).round().ge(0)),
    "in the backward pass of Own": function_of(lambda ctx, g: SEEN.append(1) or g),
    "when run again": function_of(
        lambda ctx, g: g * ctx.saved_tensors[0].abs_(),
        lambda ctx, x: ctx.save_for_backward(x.sin()) or x * 2,
    ),
    "mixes the rows": function_of(lambda ctx, g: g / g.norm()),
    "custom autograd function Own": lambda h: function_of(
        lambda ctx, g: g, lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2)
    )(h * 1),
    "sqrt, which has no kernel for complex": lambda h: (h + 1j).sqrt().real,
    "transposed": lambda h: F.conv_transpose1d(h[:, None], h.new_ones(1, 1, 1))[:, 0],
    "two indices": lambda h: h * h.view(-1, 2, 2)[0, h.argmax(1) % 2, h.argmin(1) % 2][:, None],
    "sets a tensor's .data": binarised,
    "gradient hook": lambda h: (y := h * 1).grad_fn.register_prehook(lambda g: (2 * g[0],)) and y,
    "several outputs and set_materialize_grads": lambda h: Optional.apply(h)[0],
    "max_pool": lambda h: F.max_pool1d(h[:, None], 2)[:, 0].repeat(1, 2),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_cannot_be_compiled_is_named(cause, x):
    in_a_loop(Cell(lambda _, h: OBSTACLES[cause](h)).double(), x, cause)


@pytest.mark.parametrize("kind", ["full_backward_pre", "full_backward"])
def test_a_modules_backward_hook_runs_at_every_step(kind, x):
    cell = Cell(lambda _, h: h).double()
    agree(cell, x)
    getattr(cell.linear, f"register_{kind}_hook")(lambda _, g, *rest: (g[0].clamp(-0.1, 0.1),))
    in_a_loop(cell, x, "gradient hook")


def test_a_backward_pass_on_a_weight_alone_must_be_linear(x):
    def hooked(weight):
        (copy := weight * 1).register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return copy

    cell = Cell(lambda self, h: h @ self.change(self.weight), weight=(4, 4)).double()
    cell.change = function_of(lambda ctx, g: g / 2, lambda ctx, weight: weight.round())
    agree(cell, x)
    for cell.change, cause in (Clipped.apply, "Clipped, whose backward"), (hooked, "gradient hook"):
        in_a_loop(cell, x, cause)


def test_torchs_attention_and_cosine_similarity(x):
    def step(self, h):
        memory = torch.stack([h, h.sin(), h.cos()], 1)
        heads, mask = memory.view(-1, 3, 2, 2).transpose(1, 2), torch.ones(3, 3).tril(-1).bool()
        attended = F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2)
        read = self.attention(h[:, None], attended.flatten(2), memory, need_weights=False)[0]
        return F.cosine_similarity(read, memory * mask[:, :1], dim=2) @ self.weight

    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    agree(Cell(step, attention=attention, weight=(3, 4)).double(), x)


def test_one_hot_and_a_mask_that_writes_one_number(x):
    def step(_, h):
        h = h * F.one_hot(h.argmax(1), 4) + h
        h[h > 0.2] = -1.0
        return h

    agree(Cell(step).double(), x)


@pytest.mark.parametrize("token", [-1, 7])
def test_an_index_out_of_range_raises(token, device):
    table, tokens = nn.Embedding(7, 3), torch.randint(7, (4, 3))
    layer = bs.nn.Recurrence(lambda x, _: (table(x), None), compile=True)
    tokens[2, 1] = token
    with pytest.raises(IndexError, match=r"out of range, in row 1"):
        layer(tokens)
    assert torch.equal(layer(tokens, lengths=[4, 2, 4])[0][:, 0], table(tokens[:, 0]))


@pytest.mark.parametrize("is_in_state", [False, True])
def test_attention_over_another_length_compiles_nothing(is_in_state, x, caplog):
    query, start = nn.Linear(2 + 4, 4).double(), x.new_zeros(3, 4)

    def cell(x, state):
        h, keys = state or (start, None)
        memory = keys if is_in_state else source
        weights = torch.bmm(memory, query(torch.cat([x, h], 1))[..., None]).softmax(1)
        h = torch.bmm(weights.mT, memory)[:, 0]
        return h, (h, keys)

    for turn, length in enumerate([7, 5, 33, 18, 6]):
        source = torch.randn(3, length, 4, dtype=x.dtype, requires_grad=True)
        caplog.clear()
        found = []
        for compile in True, False:
            output, _ = bs.nn.Recurrence(cell, compile=compile)(
                x, (start, source) if is_in_state else None
            )
            found.append(
                [output, *torch.autograd.grad(output.sin().sum(), [x, source, query.weight])]
            )
        assert_matches(*found)
        assert not (turn and "compiling" in caplog.text)


@pytest.mark.parametrize("name", ["LSTM", "MinGRU", "SLSTM"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_loops_dtypes_and_is_as_accurate(name, dtype, device):
    cell = (LSTMEquations if name == "LSTM" else manual()[name])(2, 4)
    x = torch.randn(9, 3, 2).to(dtype).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        found, expected = (results(cell, x, compile) for compile in (True, False))
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    exact = results(cell.double(), x.double(), False)
    ours, loops = (
        sum((a - b).norm() / b.norm() for a, b in zip(each, exact, strict=True))
        for each in (found, expected)
    )
    assert ours < 1.5 * loops


def test_complex_input_and_state(device):
    pole = torch.randn(2, dtype=torch.cdouble, requires_grad=True)
    x = torch.randn(5, 3, 2, dtype=torch.cdouble, requires_grad=True)

    def cell(x, h):
        h = x.conj() if h is None else pole.conj() * h / 2 + x
        return h * pole, h

    found = []
    for compile in True, False:
        output, state = bs.nn.Recurrence(cell, compile=compile)(x.conj(), lengths=[5, 2, 3])
        loss = (output.real * output.imag).sum() + state.abs().sum()
        found.append([output, state, *torch.autograd.grad(loss, [x, pole])])
    torch.testing.assert_close(*found)


def test_an_exponential_at_the_ends_of_its_range(device):
    for dtype, edge in (torch.float32, 88.0), (torch.float64, 709.0):
        near = torch.linspace(-1, 1, 41, dtype=dtype)
        x = torch.cat(
            [near * 60, near + edge, near - edge + 3, 1 / near[19:22], near[:1] / 0, 0 / near]
        )
        found, _ = bs.nn.Recurrence(lambda x, _: (x.exp(), None), compile=True)(x.expand(2, 1, -1))
        tolerance = 2 * torch.finfo(dtype).eps
        torch.testing.assert_close(found[0, 0], x.exp(), rtol=tolerance, atol=0, equal_nan=True)
