"""Solves that data or noise drive, beside torchcde, torchsde and jitted diffrax."""

import functools
import timeit
from collections.abc import Callable

import torch
from torch import Tensor, nn

import backsweep as bs
from benchmarks.measures import milliseconds, peak_bytes, ratio, relative_error, seconds
from benchmarks.tables import Table

WIDTH = 32
CDE_BATCH, KNOTS, CHANNELS = 64, 100, 4
SDE_BATCH, STEPS, STATES = 256, 200, 8

Gradient = Callable[[], Tensor]


def _network(inputs: int, outputs: int, last: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs), last)


def _gradient(final: Tensor, *networks: nn.Module) -> Tensor:
    parameters = [each for network in networks for each in network.parameters()]
    return torch.cat([x.flatten() for x in torch.autograd.grad(final.square().mean(), parameters)])


def _controlled_problem(knots: int) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the field, a random walk [K, B, C] at the times 0, 1, ..., and the first state."""
    series = torch.randn(knots, CDE_BATCH, CHANNELS).cumsum(0) / knots**0.5
    return _network(WIDTH, WIDTH * CHANNELS, nn.Tanh()), series, torch.randn(CDE_BATCH, WIDTH)


def _our_cde(network: nn.Module, series: Tensor, u0: Tensor, **options: object) -> Gradient:
    x = bs.ode.Interpolation(range(len(series)), series, "cubic")

    def field(t: Tensor, u: Tensor) -> Tensor:
        return (network(u).view(-1, WIDTH, CHANNELS) @ x.derivative(t).unsqueeze(2)).squeeze(2)

    solve = functools.partial(bs.ode.solve, field, u0, (0, len(series) - 1), **options)
    return lambda: _gradient(solve().u_final, network)


def _torchcde(network: nn.Module, series: Tensor, u0: Tensor, is_adaptive: bool) -> Gradient:
    import torchcde

    x = torchcde.CubicSpline(torchcde.natural_cubic_coeffs(series.transpose(0, 1)))
    options = {"method": "rk4", "options": {"step_size": 1}}
    if is_adaptive:
        options = {"rtol": 1e-5, "atol": 1e-7, "options": {"jump_t": x.grid_points}}

    def gradient() -> Tensor:
        def field(t: Tensor, u: Tensor) -> Tensor:
            return network(u).view(-1, WIDTH, CHANNELS)

        return _gradient(
            torchcde.cdeint(x, field, u0, x.interval, False, **options)[:, -1], network
        )

    return gradient


def neural_cde(device: torch.device) -> Table:
    from benchmarks import diffrax_driven

    caption = (
        f"A loss and its gradient in float32: batch {CDE_BATCH}, {KNOTS} knots of a natural cubic "
        f"spline with {CHANNELS} channels, and {WIDTH} states and hidden units. Fixed steps are of "
        "fourth order, one for each knot. Adaptive ones are at rtol 1e-5, and end at each knot. "
        "The error is the gradient's, against float64 at rtol 1e-9."
    )
    table = Table("A neural CDE", caption, ["steps", "solver", "ms", "error", "over compiled"])
    network, series, u0 = problem = _controlled_problem(KNOTS)
    exact = _our_cde(
        network.double(), series.double(), u0.double(), rtol=1e-9, atol=1e-11, compile=True
    )()
    network.float()
    for name, solver in ("fixed", bs.ode.RK4(1)), ("adaptive", bs.ode.Tsit5()):
        jobs = {
            "backsweep, compiled": _our_cde(*problem, solver=solver, compile=True),
            "backsweep, eager": _our_cde(*problem, solver=solver),
            "torchcde": _torchcde(*problem, name == "adaptive"),
            "diffrax, jitted": diffrax_driven.cde(*problem, name == "adaptive"),
        }
        errors = [relative_error(job(), exact) for job in jobs.values()]
        took = seconds(device, *jobs.values(), rounds=7)
        table.failed |= max(errors) > 0.1
        for label, own, error in zip(jobs, took, errors, strict=True):
            table.rows.append(
                [name, label, milliseconds(own), f"{error:.0e}", str(ratio(own, took[0]))]
            )
    return table


def more_knots(device: torch.device) -> Table:
    caption = f"The neural CDE with fixed steps, at {KNOTS} and at {10 * KNOTS:,} knots."
    table = Table("Ten times the knots", caption, ["path", "trained", "ms", "ms, tenfold", "ratio"])
    for compile, trains_values in (True, False), (True, True), (False, False):
        jobs = []
        for network, series, u0 in map(_controlled_problem, (KNOTS, 10 * KNOTS)):
            series.requires_grad_(trains_values)
            jobs.append(_our_cde(network, series, u0, solver=bs.ode.RK4(1), compile=compile))
        few, many = seconds(device, *jobs, rounds=7)
        labels = "compiled" if compile else "eager", "field" + " and values" * trains_values
        table.rows.append([*labels, milliseconds(few), milliseconds(many), str(ratio(many, few))])
    return table


def _our_sde(
    drift: nn.Module, noise: nn.Module, u0: Tensor, steps: int, **options: object
) -> Tensor:
    options |= {"noise": lambda t, u: noise(u), "solver": bs.ode.EulerMaruyama(1 / steps)}
    return _gradient(
        bs.ode.solve(lambda t, u: drift(u), u0, (0, 1), **options).u_final, drift, noise
    )


def _stochastic_problem(states: int) -> tuple[nn.Module, nn.Module, Tensor]:
    networks = (_network(states, states, last) for last in (nn.Identity(), nn.Sigmoid()))
    return *networks, torch.randn(SDE_BATCH, states)


class _TorchsdeModel(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, drift: nn.Module, noise: nn.Module) -> None:
        super().__init__()
        self.f, self.g = lambda t, u: drift(u), lambda t, u: noise(u)


def _torchsde(drift: nn.Module, noise: nn.Module, u0: Tensor) -> Tensor:
    import torchsde

    path = torchsde.BrownianInterval(0.0, 1.0, u0.shape, dt=1 / STEPS)
    span, options = torch.tensor([0.0, 1.0]), {"method": "euler", "dt": 1 / STEPS}
    return _gradient(
        torchsde.sdeint(_TorchsdeModel(drift, noise), u0, span, path, **options)[-1], drift, noise
    )


def neural_sde(device: torch.device) -> Table:
    from benchmarks import diffrax_driven

    caption = (
        f"A loss and its gradient in float32: batch {SDE_BATCH}, {STEPS} Euler-Maruyama steps, and "
        f"networks of width {WIDTH} for the drift and for diagonal noise. Each library draws its "
        "own noise, so the gradients agree only to sampling error. diffrax draws all its "
        "increments at once, which is its fastest way."
    )
    table = Table("A neural SDE", caption, ["states", "solver", "ms", "over compiled"])
    for states in STATES, WIDTH:
        problem = _stochastic_problem(states)
        jobs = {
            "backsweep, compiled": functools.partial(_our_sde, *problem, STEPS, compile=True),
            "backsweep, eager": functools.partial(_our_sde, *problem, STEPS),
            "torchsde": functools.partial(_torchsde, *problem),
            "diffrax, jitted": diffrax_driven.sde(*problem, STEPS),
        }
        ours, *others = (job() for job in jobs.values())
        table.failed |= max(relative_error(each, ours) for each in others) > 0.5
        took = seconds(device, *jobs.values(), rounds=7)
        for label, own in zip(jobs, took, strict=True):
            table.rows.append([str(states), label, milliseconds(own), str(ratio(own, took[0]))])
    return table


def sde_memory(device: torch.device) -> Table:
    caption = f"Peak megabytes that the compiled neural SDE with {STATES} states adds."
    counts, problem = (STEPS, 10 * STEPS, 100 * STEPS), _stochastic_problem(STATES)
    table = Table("Memory with noise", caption, ["checkpoints", *(f"{n:,} steps" for n in counts)])
    for checkpoints in None, 16:
        options = {"sensitivity": bs.ode.DiscreteAdjoint(checkpoints), "compile": True}
        jobs = (functools.partial(_our_sde, *problem, steps, **options) for steps in counts)
        table.rows.append(
            [str(checkpoints), *(f"{peak_bytes(device, job) / 1e6:.1f}" for job in jobs)]
        )
    return table


def _neurons(count: int, spiking: int) -> None:
    def reset(t: Tensor, v: Tensor, fired: Tensor) -> Tensor:
        return v * ~nn.functional.pad(fired, (0, count - spiking))

    drive = torch.linspace(1.5, 2.5, count, requires_grad=True)
    spike = bs.ode.ContinuousCallback(lambda t, v: v[:, :spiking] - 1, reset, 1)
    sol = bs.ode.solve(
        lambda t, v: drive - v, torch.zeros(4, count), (0, 2), callbacks=spike, compile=True
    )
    sol.events.times.sum().backward()


def many_conditions(device: torch.device) -> Table:
    caption = (
        "Seconds for the first loss and gradient of leaky neurons. One callback has a condition "
        "for two of them, or for each."
    )
    table = Table("Compiling many conditions", caption, ["neurons", "two", "each", "ratio"])
    _neurons(2, 2)  # The first compilation of a process also loads the compiler.
    for count in 3, 15, 50, 200:
        two, each = (
            timeit.timeit(functools.partial(_neurons, count, n), number=1) for n in (2, count)
        )
        table.rows.append([str(count), f"{two:.1f}", f"{each:.1f}", f"{each / two:.2f}"])
    return table
