"""Each of `options` and `adjoint_options` has its effect, on every path that a call may take."""

import itertools
import math

import pytest
import torch

from backsweep import SlowPathWarning, ode
from tests.ode.test_faults import approx, decay, grad

BOTH = pytest.mark.parametrize("name", ["odeint", "odeint_adjoint"])


class Logged:
    """A field that notes each callback as `(t, dt, y)`, under the end of its name."""

    def __init__(self, field, kinds=("step", "accept_step", "reject_step")):
        self.field, self.log = field, {}
        for name in (kind + suffix for kind in kinds for suffix in ("", "_adjoint")):
            self.log[name] = log = []
            setattr(self, f"callback_{name}", lambda t, y, dt, x=log: x.append((t, dt, y)))

    def __call__(self, t, y):
        return self.field(t, y)

    def times(self, name):
        return [t.item() for t, _, _ in self.log[name]]

    def lengths(self, name):
        return [dt.item() for _, dt, _ in self.log[name]]


def end_of(name, func, y0, times, **options):
    t = torch.tensor(times, dtype=y0.real.dtype, device=y0.device)
    return getattr(ode, name)(func, y0, t, **options)[-1]


@BOTH
@pytest.mark.parametrize(("method", "sign"), [("bosh3", 1), ("dopri5", -1), ("rodas5p", 1)])
def test_callbacks_see_each_try_once(name, method, sign, tensor):
    func, y0 = Logged(lambda t, y: -sign * y), tensor(1.0)
    options = {"method": method, "rtol": 1e-5, "options": {"first_step": 2, "max_step": 2}}
    end_of(name, func, y0, [0, 3 * sign], **options).backward()
    tries, accepted, rejected = (func.log[x] for x in ("step", "accept_step", "reject_step"))
    assert len(tries) == len(accepted) + len(rejected)
    assert (func.times("reject_step")[0], func.lengths("reject_step")[0]) == (0, 2)
    ends = [0, *itertools.accumulate(sign * dt for dt in func.lengths("accept_step"))]
    assert ends == approx([*func.times("accept_step"), 3 * sign], 1e-12)
    assert [y.item() for _, _, y in accepted] == approx(
        [math.exp(-abs(t)) for t in ends[:-1]], 1e-3
    )


@BOTH
def test_accepted_steps_reach_past_each_switch_and_the_event(name, tensor):
    func = Logged(lambda t, y: -y if y > 0.5 else -2 * y)
    time, _ = ode.odeint_event(
        func, tensor(1.0), 0, event_fn=lambda t, y: y - 0.25, odeint_interface=getattr(ode, name)
    )
    starts, last = func.times("accept_step"), func.lengths("accept_step")[-1]
    assert starts == sorted(set(starts))
    assert min(abs(t - math.log(2)) for t in starts) < 1e-6
    assert starts[-1] < time.item() <= starts[-1] + last


@pytest.mark.parametrize(
    "options", [{}, {"method": "rk4", "options": {"step_size": 0.05}}], ids=["adaptive", "fixed"]
)
def test_adjoint_callbacks_get_the_augmented_state(options, tensor):
    k = tensor(0.5)
    kinds = ["step"] if options else ["step", "accept_step"]
    func, y0 = Logged(lambda t, y: -k * y, kinds), tensor([1.0, 2.0])
    end = end_of("odeint_adjoint", func, y0, [0, 2], adjoint_params=[k], **options)
    assert not func.log["step_adjoint"]
    end.sum().backward()
    steps = func.log[f"{kinds[-1]}_adjoint"]
    assert sum(dt.item() for _, dt, _ in steps) == approx(2, 1e-12)
    for t, _, (_, y, adjoint, of_k) in steps:
        expected = y0 * (-t / 2).exp(), (t / 2 - 1).exp().expand(2), -3 * (2 - t) / math.e
        torch.testing.assert_close((y, adjoint, of_k), expected, rtol=1e-5, atol=1e-7)


def test_fixed_steps_to_an_event_are_told_in_both_passes(tensor):
    func, fixed = Logged(decay, ["step"]), {"method": "rk4", "options": {"step_size": 0.25}}
    time, _ = ode.odeint_adjoint(
        func, tensor(1.0), tensor([0.0, 1.0]), event_fn=lambda t, y: y - 0.5, **fixed
    )
    time.backward()
    assert func.times("step") == [0, 0.25, 0.5]
    assert func.times("step_adjoint") == [time.item(), 0.5, 0.25]


def test_fixed_steps_warn_of_callbacks_that_never_come(tensor):
    with pytest.warns(UserWarning, match="func.callback_accept_step is never called"):
        end_of("odeint", Logged(decay, ["accept_step"]), tensor(1.0), [0, 1], method="euler")


def test_a_callbacks_state_has_its_gradient_or_raises(tensor):
    y0, func = tensor(1.0), Logged(decay)
    end_of("odeint", func, y0, [0, 1])
    t, _, y = func.log["step"][-1]
    assert grad(y, y0) == approx([math.exp(-t.item())], 1e-6)

    end = end_of("odeint", func, y0, [0, 1], method="rodas5p")
    with pytest.raises(RuntimeError, match="Detach it in the callback"):
        grad(end + func.log["step"][-1][2], y0)
    end = ode.odeint(func, y0, t := tensor([0.0, 1.0]))[-1]
    with pytest.raises(RuntimeError, match="Detach them in the callback"):
        grad(end + func.log["step"][-1][1], t)


def test_a_callback_may_change_the_field_unless_an_adjoint_repeats_it(tensor):
    k, rates = tensor(1.0), []
    func = lambda t, y: k * len(rates) + 0 * y  # noqa: E731
    func.callback_step = lambda t, y, dt: rates.append(t)
    assert grad(end_of("odeint", func, tensor(0.0), [0, 1, 2, 3], method="euler"), k) == [6]
    end = end_of("odeint_adjoint", func, tensor(0.0), [0, 1, 2, 3], method="euler")
    with pytest.raises(ode.SolveError, match="gave another result"):
        end.backward()


@BOTH
def test_min_step_overrules_the_tolerance(name, tensor):
    func, y0 = Logged(decay), tensor(1.0)
    options = {"method": "adaptive_heun", "options": {"min_step": 0.1}}
    end = end_of(name, func, y0, [0, 1], **options)
    assert [end.item(), *grad(end, y0)] == approx([(1 - 0.1 + 0.1**2 / 2) ** 10] * 2, 1e-12)
    assert func.lengths("step") == approx([0.1] * 10, 1e-12)


@BOTH
def test_a_step_that_is_not_finite_may_go_below_min_step(name, tensor):
    options = {"options": {"min_step": 1.9}, "method": "bosh3"}
    assert end_of(name, lambda t, y: -(y**1.5), tensor(1.0), [0, 2], **options).isfinite()


@BOTH
def test_the_controllers_factors(name, tensor):
    def lengths(field, **options):
        end_of(name, func := Logged(field), tensor(1.0, False), [0, 4], options=options)
        return func.lengths("step")

    assert lengths(lambda t, y: 0 * y, first_step=0.5, ifactor=2) == [0.5, 1, 2, 0.5]
    assert lengths(decay, first_step=4, dfactor=0.5)[:3] == [4, 2, 1]
    usual, careful = (lengths(decay, first_step=0.1, safety=x)[1] for x in (0.9, 0.6))
    assert careful == approx(usual * 2 / 3, 1e-12)


@BOTH
def test_dtype_is_that_of_the_steps_times(name, device):
    def times(dtype, state_dtype):
        y0 = torch.ones(1, dtype=state_dtype, device=device)
        end = end_of(name, func := Logged(decay), y0, [0, 3], options={"dtype": dtype})
        assert end.item() == approx(math.exp(-3), 1e-5)
        return func.log["accept_step"][0][0].dtype, func.times("accept_step")

    narrow, wide = torch.float32, torch.float64
    (dtype, rounded), (default, exact) = times(narrow, narrow), times(wide, narrow)
    assert (dtype, default, times(narrow, wide)[0]) == (narrow, wide, wide)
    assert rounded != exact


@BOTH
def test_norm_decides_what_is_resolved(name, tensor):
    def solve(**options):
        func = Logged(lambda t, y: (-y[0], (40 * t).cos().expand(2)))
        y0, t = (tensor(1.0), tensor([0.0, 0.0])), tensor([0.0, 1.0], False)
        slow, _ = getattr(ode, name)(func, y0, t, options=options)
        assert [slow[-1].item(), *grad(slow[-1], y0[0])] == approx([1 / math.e] * 2, 1e-6)
        return len(func.log["step"])

    first, strict = (solve(norm=lambda y, x=x: x * y[0].abs()) for x in (1, 100))
    assert 1.5 * first < strict < solve()


def backward_steps(tensor, adjoint_options, **arguments):
    """Only the gradient of `a` is hard to integrate."""
    a, y0 = tensor([0.0]), tensor([1.0])
    func = Logged(lambda t, y: a * (30 * t).cos() - y)
    arguments |= {"adjoint_options": adjoint_options, "adjoint_params": [a]}
    end = end_of("odeint_adjoint", func, y0, [0, 1], **arguments)
    of_y0, of_a = grad(end, y0, a)
    assert of_y0 == approx(1 / math.e, 1e-5)
    return func, of_a


def test_adjoint_norms(tensor):
    def largest(errors):
        assert [list(each.shape) for each in errors] == [[], [1], [1], [1]]
        return max(each.abs().max() for each in errors)

    norms = None, largest, "seminorm", lambda errors: errors[2].abs().max()
    results = [backward_steps(tensor, {"norm": norm}) for norm in norms]
    default, own, seminorm, blind = (len(func.log["step_adjoint"]) for func, _ in results)
    assert seminorm == blind < min(default, own) / 3
    exact = (math.cos(30) + 30 * math.sin(30) - 1 / math.e) / 901
    assert [of_a for _, of_a in results[:2]] == approx([exact] * 2, 1e-5)


def test_the_states_norm_measures_its_adjoint_too(tensor):
    seminorm = {"norm": "seminorm"}
    norms = ({"norm": lambda y, x=x: x * y.abs().max()} for x in (1, 1e3))
    loose, strict = (backward_steps(tensor, seminorm, options=each)[0] for each in norms)
    assert len(strict.log["step_adjoint"]) > 2.5 * len(loose.log["step_adjoint"])


def test_adjoint_norm_and_callbacks_take_a_batch_of_cotangents(tensor):
    k = tensor([0.5, 2.0])
    func, norm = Logged(lambda t, y: -k * y), lambda x: max(each.abs().max() for each in x)
    end = end_of("odeint_adjoint", func, 1 + 0 * k.detach(), [0, 1], adjoint_options={"norm": norm})
    [found] = torch.autograd.grad(end, k, torch.eye(2).to(k), is_grads_batched=True)
    torch.testing.assert_close(found, -(-k).exp().diag(), rtol=1e-6, atol=0)
    assert func.log["step_adjoint"][0][2][2].tolist() == [[1, 0], [0, 1]]


def test_adjoint_options_steer_the_backward_steps_alone(tensor):
    options = {"first_step": 1e-3, "max_step": 0.05, "step_t": [0.321], "norm": "seminorm"}
    func, _ = backward_steps(tensor, options)
    lengths = func.lengths("step_adjoint")
    assert (lengths[0], max(lengths)) == approx((1e-3, 0.05), 1e-2)
    assert 0.321 in func.times("step_adjoint")
    assert 0.321 not in func.times("step")
    assert max(func.lengths("step")) > 0.1

    func, _ = backward_steps(tensor, {"min_step": 0.25, "first_step": 0.25})
    assert not func.log["reject_step_adjoint"]
    assert len(func.log["step_adjoint"]) <= 6
    with pytest.raises(ode.SolveError, match="The backward pass failed"):
        backward_steps(tensor, {"max_num_steps": 3})


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_the_backward_pass_stops_at_a_hidden_jump(tensor):
    k, func = tensor(1.0), Logged(lambda t, y: -k * y * (1 if t.item() > 0.3137 else 3))
    end = end_of("odeint_adjoint", func, tensor(1.0), [1, 0], options={"jump_t": [0.3137]})
    assert grad(end, k) == approx([1.6274 * math.exp(1.6274)], 1e-7)
    assert 0.3137 in func.times("accept_step_adjoint")
    assert 0.3137 not in func.times("reject_step_adjoint")


@BOTH
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("times", [[0, 1, 2], [2, 1, 0]])
def test_perturb_reads_the_field_inside_each_step(name, dtype, times, device):
    k, seen = torch.ones((), dtype=dtype, device=device, requires_grad=True), []

    def solve(perturb):
        seen.clear()
        field = lambda t, y: seen.append(t.item()) or k * (t >= 1)  # noqa: E731
        options = {"method": "heun2", "options": {"perturb": perturb}}
        return grad(end_of(name, field, 0 * k.detach(), times, **options), k)

    sign = 1 - times[0]
    assert solve(False) == [1.5 * sign]
    assert solve(True) == [sign]
    assert not {0, 1, 2} & set(seen)


def test_perturb_with_an_event(tensor):
    def time(interface, **options):
        field = lambda t, y: 1 + (t >= 1) + 0 * y  # noqa: E731
        arguments = {"method": "heun2", "options": {"step_size": 0.5, **options}}
        t = tensor([0.0, 1.0], False)
        return interface(field, tensor(0.0), t, event_fn=lambda t, y: y - 2.5, **arguments)[
            0
        ].item()

    assert time(ode.odeint) == time(ode.odeint_adjoint) == approx(1.625, 1e-12)
    assert time(ode.odeint, perturb=True, interp="cubic") == approx(1.75, 1e-12)
    with pytest.warns(SlowPathWarning, match="perturb"):
        assert time(ode.odeint_adjoint, perturb=True) == approx(1.75, 1e-12)


@BOTH
@pytest.mark.parametrize("times", [[0.0, 0.33, 1.0], [1.0, 0.33, 0.0]])
def test_grid_and_cubic_saves_have_the_derivatives_of_their_values(name, times, tensor):
    def solve(t, k, power):
        def grid(func, y0, t):
            shares = torch.linspace(0, 1, 5).to(t).clamp(min=1e-30) ** power
            return torch.lerp(t[0], t[-1], shares)

        options = {"method": "heun3", "options": {"grid_constructor": grid, "interp": "cubic"}}
        return getattr(ode, name)(lambda t, y: k * t.cos() * y, k.exp(), t, **options)

    assert torch.autograd.gradcheck(solve, (tensor(times), tensor(0.7), tensor(1.5)))


@BOTH
def test_cubic_interpolation_locates_an_event(name, tensor):
    level, options = tensor(0.5), {"step_size": 0.1, "interp": "cubic"}
    arguments = {"method": "rk4", "options": options, "event_fn": lambda t, y: y - level}
    time, _ = getattr(ode, name)(decay, tensor(1.0), tensor([0.0, 1.0]), **arguments)
    assert [time.item(), *grad(time, level)] == approx([math.log(2), -2], 2e-5)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("rk4", {"grid_constructor": lambda func, y0, t: torch.linspace(0, 1, 5)}),
        ("euler", {"step_size": 0.25, "interp": "cubic"}),
    ],
)
def test_a_saves_second_derivative_raises_where_it_would_be_wrong(method, options, tensor):
    def curvature(**arguments):
        t = tensor([0.0, 0.4, 1.0])
        [slopes] = torch.autograd.grad(
            ode.odeint(decay, tensor(1.0), t, **arguments)[1], t, create_graph=True
        )
        return torch.autograd.grad(slopes[1], t)[0][1].item()

    cubic = options | {"interp": "cubic"}
    assert curvature(method="rk4", options=cubic) == approx(math.exp(-0.4), 5e-3)
    with pytest.raises(RuntimeError, match="above order 1"):
        curvature(method=method, options=options)


def fixed(**options):
    return {"method": "rk4", "options": options}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": 3}, "options must be a dict"),
        ({"options": {"min_step": -1}}, r"options\['min_step'\] must be a finite number of 0 or"),
        ({"options": {"min_step": 2, "max_step": 1}}, "above max_step"),
        ({"options": {"dfactor": 1}}, "between 0 and 1"),
        ({"options": {"dtype": torch.int64}}, "must be torch.float32 or torch.float64"),
        ({"options": {"norm": "seminorm"}}, "goes in adjoint_options"),
        ({"options": {"norm": abs}}, r"must return one number .* shape \[2\]"),
        ({"adjoint_options": {"norm": "max"}}, "must be 'seminorm' or a function"),
        ({"adjoint_options": {"safety": 2}}, r"adjoint_options\['safety'\] must be"),
        (fixed(interp="quadratic"), "must be 'linear' or 'cubic'"),
        (fixed(step_size=1, grid_constructor=max), "both step_size and grid_constructor"),
        (fixed(grid_constructor=lambda f, y, t: [0, 1]), "must return the times of the steps"),
        (fixed(grid_constructor=lambda f, y, t: t / 2), "its ends are elsewhere"),
        (fixed(grid_constructor=lambda f, y, t: t[[0, 1, 0, 1]]), "out of order"),
        (fixed(step_size=1) | {"adjoint_options": {"step_size": 2}}, "retraces the forward one"),
        (
            {"func": lambda t, y: torch.rand_like(y), "adjoint_options": {"max_step": 1}},
            r"Leave out adjoint_options\['max_step'\]",
        ),
        ({"func": lambda t, y: 1j * y}, "Make y0 complex"),
    ],
)
@pytest.mark.cpu_only
def test_bad_options_are_named(arguments, message):
    given = {"func": decay, "y0": torch.ones(2), "t": torch.tensor([0.0, 1.0])}
    with pytest.raises((TypeError, ValueError), match=message):
        ode.odeint_adjoint(**given | arguments)


@pytest.mark.parametrize("options", [{}, {"norm": lambda y: y.abs().max()}])
@pytest.mark.parametrize("field", [decay, lambda t, y: -y * torch.where(t < 1, 0.9, 1.1)])
def test_heun_resolves_the_gradient_of_a_state_at_rest_in_few_steps(options, field, tensor):
    func, y0 = Logged(field), tensor(0.0)
    end = end_of("odeint", func, y0, [0, 2], method="adaptive_heun", rtol=1e-3, options=options)
    assert grad(end, y0) == approx([math.exp(-2)], 1e-3)
    assert len(func.log["step"]) < 100
