"""`bs.ode.solve` beside the loops that torchdiffeq's users write."""

import copy
import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from backsweep import ode
from benchmarks.measures import live_bytes, milliseconds, ratio, seconds
from benchmarks.tables import Table

SIZES = [(1, 16), (64, 16), (256, 128)]  # batch and width
END, SAVES, BALLS = 10, 50, 64
STEPS = 100, 1000
TOLERANCES = {"rtol": 1e-5, "atol": 1e-6}
SENSITIVITIES = {
    "DiscreteAdjoint()": ode.DiscreteAdjoint(),
    "DiscreteAdjoint(checkpoints=16)": ode.DiscreteAdjoint(checkpoints=16),
    "InterpolatingAdjoint()": ode.InterpolatingAdjoint(),
    "InterpolatingAdjoint(checkpointing=True)": ode.InterpolatingAdjoint(checkpointing=True),
    "BacksolveAdjoint()": ode.BacksolveAdjoint(),
    "Backprop()": ode.Backprop(),
}


class Field(nn.Sequential):
    def __init__(self, width: int) -> None:
        layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        super().__init__(*layers, nn.Linear(width, 4))

    def forward(self, t: Tensor, u: Tensor) -> Tensor:
        return super().forward(u)


def _jump(t: Tensor | None, u: Tensor) -> Tensor:
    return u / 2 + 1


def _gradient(ys: Tensor, field: Field) -> Tensor:
    gradients = torch.autograd.grad(ys.square().mean(), list(field.parameters()))
    return nn.utils.parameters_to_vector(gradients)


def our_states(field: Field, u0: Tensor, times: Tensor, **options: object) -> Tensor:
    callbacks = [ode.PresetTimeCallback(range(1, END), _jump)]
    sol = ode.solve(field, u0, (0, END), saveat=times, callbacks=callbacks, **TOLERANCES | options)
    return sol.ys


def our_neural(field: Field, u0: Tensor, times: Tensor, **options: object) -> Tensor:
    return _gradient(our_states(field, u0, times, **options), field)


def _theirs(odeint: Callable, field: Field, u: Tensor, times: Tensor, **options: object) -> Tensor:
    ys = [u[None]]
    for start, end in itertools.pairwise(range(END + 1)):
        inside = times[(times > start) & (times < end)]
        segment = torch.cat([times.new_tensor([start]), inside, times.new_tensor([end])])
        states = odeint(field, u, segment, **TOLERANCES | options)
        ys.append(states[1:] if end == END else states[1:-1])
        u = _jump(None, states[-1])
    return _gradient(torch.cat(ys), field)


def neural(device: torch.device) -> Table:
    from torchdiffeq import odeint, odeint_adjoint

    caption = (
        "Milliseconds for a loss and its gradient, and the gradient's relative error. The field "
        f"is a 4-W-W-4 tanh network, from 0 to {END}, with a jump at each whole time and {SAVES} "
        "saves."
    )
    columns = ["batch, W", "sensitivity", "ms", "error", "torchdiffeq", "ms", "error", "speed-up"]
    table = Table("Neural ODE with jumps", caption, columns)
    for batch, width in SIZES:
        field, u0 = Field(width).to(device), torch.randn(batch, 4, device=device)
        times = torch.linspace(0, END, SAVES, device=device)
        precise = copy.deepcopy(field).double(), u0.double(), times.double()
        exact = _theirs(odeint, *precise, rtol=1e-10, atol=1e-11)
        ours = [
            functools.partial(our_neural, field, u0, times, sensitivity=s)
            for s in SENSITIVITIES.values()
        ]
        peers = [
            functools.partial(_theirs, each, field, u0, times) for each in (odeint, odeint_adjoint)
        ]
        jobs = [*ours, *peers]
        errors = [f"{(job() - exact).norm() / exact.norm():.0e}" for job in jobs]
        assert max(map(float, errors)) < 1e-2, errors
        took = seconds(device, *jobs, rounds=9)
        for place, name in enumerate(SENSITIVITIES):
            peer, label = (
                (-2, "odeint") if name.startswith(("Disc", "Backp")) else (-1, "odeint_adjoint")
            )
            cells = [
                milliseconds(took[place]),
                errors[place],
                label,
                milliseconds(took[peer]),
                errors[peer],
            ]
            table.rows.append(
                [f"{batch}, {width}", name, *cells, str(ratio(took[peer], took[place]))]
            )
    return table


def fixed_steps(device: torch.device) -> Table:
    import torchdiffeq

    caption = (
        f"Milliseconds for a loss and its gradient, with the same field, {STEPS[0]} steps of RK4 "
        f"and {SAVES} saves."
    )
    columns = ["batch, W", "call", "ms", "torchdiffeq", "ms", "speed-up"]
    table, dt = Table("Fixed steps", caption, columns), END / STEPS[0]

    def by_solve(field: Field, u0: Tensor, times: Tensor, **options: object) -> Tensor:
        sol = ode.solve(field, u0, (0, END), saveat=times, solver=ode.RK4(dt), **options)
        return _gradient(sol.ys, field)

    def by_odeint(odeint: Callable, field: Field, u0: Tensor, times: Tensor) -> Tensor:
        return _gradient(odeint(field, u0, times, method="rk4", options={"step_size": dt}), field)

    peers = {
        name: functools.partial(by_odeint, getattr(torchdiffeq, name))
        for name in ("odeint", "odeint_adjoint")
    }
    calls = [
        ("solve", by_solve, "odeint"),
        ("solve, Backprop()", functools.partial(by_solve, sensitivity=ode.Backprop()), "odeint"),
        *((name, functools.partial(by_odeint, getattr(ode, name)), name) for name in peers),
    ]
    for batch, width in SIZES:
        field, u0 = Field(width).to(device), torch.randn(batch, 4, device=device)
        inputs = field, u0, torch.linspace(0, END, SAVES, device=device)
        for name, call, peer in calls:
            jobs = [functools.partial(each, *inputs) for each in (call, peers[peer])]
            found, expected = (job() for job in jobs)
            assert (found - expected).norm() < 1e-2 * expected.norm(), name
            ours, theirs = seconds(device, *jobs, rounds=5)
            cells = milliseconds(ours), peer, milliseconds(theirs), str(ratio(theirs, ours))
            table.rows.append([f"{batch}, {width}", name, *cells])
    return table


def _fall(t: Tensor, u: Tensor) -> Tensor:
    return torch.stack([u[..., 1], torch.full_like(u[..., 1], -9.81)], -1)


def our_balls(heights: Tensor, restitution: Tensor, end: float, **options: object) -> Tensor:
    def bounce(t: Tensor, u: Tensor) -> Tensor:
        return torch.stack([u[:, 0], -restitution * u[:, 1]], 1)

    floor = ode.ContinuousCallback(lambda t, u: u[:, 0], bounce, direction=-1)
    u0 = torch.stack([heights, 0 * heights], 1)
    return ode.solve(_fall, u0, (0, end), callbacks=[floor], **TOLERANCES | options).u_final[:, 0]


def _their_balls(heights: Tensor, restitution: Tensor, end: float) -> Tensor:
    from torchdiffeq import odeint, odeint_event

    finals = []
    for height in heights:
        t, u = height.new_zeros(()), torch.stack([height, 0 * height])
        while True:
            hit, states = odeint_event(_fall, u, t, event_fn=lambda t, u: u[0], **TOLERANCES)
            if hit > end:
                break
            # Without this lift, it finds the same bounce again or none.
            t, u = hit, torch.stack([0 * hit + 1e-5, -restitution * states[-1, 1]])
        finals.append(odeint(_fall, u, torch.stack([t, t.new_tensor(end)]), **TOLERANCES)[-1, 0])
    return torch.stack(finals)


def exact_balls(heights: Tensor, restitution: Tensor, end: float) -> Tensor:
    heights, restitution, g = heights.double(), restitution.double(), 9.81
    hit = (2 * heights / g).sqrt()
    y, speed = heights - g * end**2 / 2, g * hit
    while (hit < end).any():
        speed, since = restitution * speed, end - hit
        y, hit = torch.where(since > 0, speed * since - g * since**2 / 2, y), hit + 2 * speed / g
    return y


def ball_gradient(simulate: Callable, heights: Tensor, restitution: Tensor) -> Tensor:
    loss = simulate(heights, restitution, 4.0).square().sum()
    return nn.utils.parameters_to_vector(torch.autograd.grad(loss, (heights, restitution)))


def balls(device: torch.device) -> Table:
    caption = f"{BALLS} balls from heights 2 to 10, for 4 seconds, in float32, with gradients."
    table = Table("Bouncing balls", caption, ["", "ms", "gradient's error", "speed-up"])
    heights = torch.linspace(2, 10, BALLS, device=device, requires_grad=True)
    restitution = torch.tensor(0.8, device=device, requires_grad=True)

    gradient = functools.partial(ball_gradient, heights=heights, restitution=restitution)
    exact = gradient(exact_balls)
    jobs = [functools.partial(gradient, each) for each in (_their_balls, our_balls)]
    took = seconds(device, *jobs, rounds=5)
    for name, job, own in zip(["torchdiffeq's loop", "backsweep"], jobs, took, strict=True):
        error = (job() - exact).norm() / exact.norm()
        assert error < 1e-2, (name, error)
        table.rows.append([name, milliseconds(own), f"{error:.0e}", str(ratio(took[0], own))])
    return table


def memory(device: torch.device) -> Table:
    batch, width = SIZES[1]
    caption = (
        f"Peak MiB in live tensors, at batch {batch} and W = {width}, with steps set by max_step."
    )
    table = Table(
        "Memory of a solve", caption, ["sensitivity", *(f"{n} steps" for n in STEPS), "growth"]
    )
    field, u0 = Field(width).to(device), torch.randn(batch, 4, device=device)
    job = functools.partial(our_neural, field, u0, torch.linspace(0, END, SAVES, device=device))
    for name, each in SENSITIVITIES.items():
        jobs = (functools.partial(job, sensitivity=each, max_step=END / n) for n in STEPS)
        few, many = (live_bytes(device, job) / 2**20 for job in jobs)
        table.rows.append([name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}"])
    return table
