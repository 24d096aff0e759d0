"""Launching a solve's kernels: the buffers that each fills, and their reading.

Every tensor here is plain. One with an axis more than its rank has groups in front.
"""

import functools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backsweep import _torch, compiler
from backsweep.compiler import KernelSpec
from backsweep.kernels import send
from backsweep.ode._compiled.bodies._forward import COUNTS, TAPE, Counts, forward_kernel
from backsweep.ode._compiled.bodies._problem import KernelSettings, TapeEntry
from backsweep.ode._compiled.bodies._replay import replay_kernel
from backsweep.ode._compiled.bodies._stiffness import stiffness_kernel
from backsweep.ode._compiled.bodies._taped_step import ReplaySettings
from backsweep.ode._stepping._outputs import Outputs

Tensors = Mapping[Any, Tensor]

_ROWS = dict.fromkeys(["t", "taped", "is_first", "budget", "failed_at", "has_zeros"], 1)
_ROWS |= dict.fromkeys(["u", "counts", "totals", "resume", "paused", "reads", "rates"], 2)
# These have their slots before their rows, as a solution has. Unused pages then stay untouched.
_TABLES = dict.fromkeys(["times", "valid", "callback", "rate", "starts"], 2)
_TABLES |= dict.fromkeys(["ys", "before", "after", "fired", "start_states", *TAPE], 3)
_DOUBLE = torch.float64
_FIRST_STEPS, _FIRST_TAPE_BYTES = 256, 1 << 28
_NO_CALLBACK = functools.partial(torch.full, fill_value=-1)


class Kernel(NamedTuple):
    title: str
    body: Any
    settings: Hashable
    wanted: tuple[str, ...] = ()
    order: int = 0


class Form:
    """What solves of one form share. `spec` has only the tensors that are the same in all.

    Args:
        ranks: of those, and of the solves' own.
    """

    def __init__(self, spec: KernelSpec, ranks: Mapping[str, int]) -> None:
        self.spec, self.ranks = spec, {**ranks, **_ROWS, **_TABLES}
        self.settings: KernelSettings = spec.settings  # type: ignore[assignment]
        self.size, self.launchers = sum(self.settings.sizes), dict[Hashable, compiler.Launcher]()
        self.device, self.for_replay = spec.device, self.settings.for_replay()
        self.absent = _absent(self.size, spec.dtype, self.device)
        self.widest = self.settings.widest
        self.captures = {name for each in spec.functions for name in each.captures}

    def rank(self, key: Any) -> int:
        """A gradient's name begins with "of_". Directions are rows."""
        name = key if isinstance(key, str) else key[0]
        return 1 if name == "of_start" else self.ranks.get(name.removeprefix("of_"), 2)

    def complete(self, tensors: Tensors, groups: int | None) -> KernelSpec:
        tensors = {**self.spec.tensors, **tensors}
        axes = {**self.spec.indexed, **dict.fromkeys(_TABLES, 0)}
        indexed = axes | {f"of_{name}": axis for name, axis in axes.items()}
        grouped = {key for key, each in tensors.items() if each.ndim > self.rank(key)}
        return self.spec._replace(tensors=tensors, indexed=indexed, groups=groups, grouped=grouped)


@dataclass(slots=True)
class Launches:
    """One solve's own tensors, in so many groups."""

    form: Form
    tensors: Tensors
    groups: int | None

    def __call__(self, kernel: Kernel, more: Tensors) -> dict[str, Tensor]:
        """Return the gradients that the kernel wants."""
        tensors = {**self.tensors, **more}
        key = kernel, self.groups is None, *tensors
        if (launcher := self.form.launchers.get(key)) is None:
            spec = self.form.complete(tensors, self.groups)._replace(**kernel._asdict())
            constants = spec.tensors.keys() - tensors.keys()
            launcher = self.form.launchers[key] = compiler.Launcher(spec, constants)
        return launcher(tensors, self.groups)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name] if name in self.tensors else self.form.spec.tensors[name]

    def with_tensors(self, more: Tensors) -> "Launches":
        return Launches(self.form, {**self.tensors, **more}, self.groups)

    def rows(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(
            self._shape(self.form.spec.batch, *shape), dtype=dtype, device=self.form.device
        )

    def table(self, dtype: torch.dtype, slots: int, *width: int, make: Any = torch.empty) -> Tensor:
        shape = self._shape(slots, self.form.spec.batch, *width)
        return make(shape, dtype=dtype, device=self.form.device)  # type: ignore[no-any-return]

    def _shape(self, *shape: int) -> tuple[int, ...]:
        return shape if self.groups is None else (self.groups, *shape)

    def new_outputs(self, saves: int, events: int) -> dict[str, Tensor]:
        size, dtype = self.form.size, self.form.spec.dtype
        return {
            "ys": self.table(dtype, saves, size, make=torch.zeros),
            "t": self.rows(_DOUBLE),
            "u": self.rows(dtype, size),
            "times": self.table(_DOUBLE, events, make=torch.zeros),
            "before": self.table(dtype, events, size, make=torch.zeros),
            "after": self.table(dtype, events, size, make=torch.zeros),
        }

    def new_results(self, saves: int, events: int) -> dict[str, Tensor]:
        """Return what the forward kernel fills, other than its tape."""
        results = self.new_outputs(saves, events)
        if widest := self.form.widest:
            results["fired"] = self.table(torch.bool, events, widest, make=torch.zeros)
        return results | {
            "valid": self.table(torch.bool, saves, make=torch.zeros),
            "callback": self.table(torch.int64, events, make=_NO_CALLBACK),
            "rate": self.table(_DOUBLE, events, make=torch.zeros),
            "counts": self.rows(torch.int64, len(COUNTS)),
            "totals": self.rows(_DOUBLE, 2),
        }

    def new_tape(self, steps: int) -> dict[str, Tensor]:
        tape = {"steps": self.table(_DOUBLE, steps, len(TapeEntry._fields))}
        tape["states"] = self.table(self.form.spec.dtype, steps, self.form.size)
        if modes := self.form.settings.modes:
            tape["modes"] = self.table(_DOUBLE, steps, modes)
        if widest := self.form.widest:
            tape["crossed"] = self.table(torch.bool, steps, widest)
        return tape

    def new_gradients(self, wanted: Collection[str]) -> dict[str, Tensor]:
        """Return the buffers for the gradients of all but the captures."""
        found = {
            "of_start": self.rows(_DOUBLE),
            "of_u0": self.rows(self.form.spec.dtype, self.form.size),
        }
        for name in "at", "saves", *(x for x in self.tensors if x.startswith("values")):
            like = self[name]
            slots, *shape = like.shape[1 - self.form.ranks[name] :]
            is_wanted = name in wanted
            found[f"of_{name}"] = (
                self.rows(like.dtype, slots, *shape)
                if is_wanted
                else nothing(self.form.device, like.dtype, 1, 0, *shape)
            )
        return found


@functools.cache
def nothing(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    """Return zeros that no kernel writes: a row, or a table without slots."""
    with torch.inference_mode(False), _torch.outside_func_transforms():
        return torch.zeros(shape, dtype=dtype, device=device)


def _absent(size: int, dtype: torch.dtype, device: torch.device) -> Outputs:
    zeros = functools.partial(nothing, device)
    states, times = zeros(dtype, 0, 1, size), zeros(_DOUBLE, 0, 1)
    return Outputs(states, zeros(_DOUBLE, 1), zeros(dtype, 1, size), times, states, states)


class Forward(NamedTuple):
    """What is kept of a forward kernel's run. `most` has the largest of each count."""

    tape: dict[str, Tensor]
    counts: Tensor
    most: Any

    @classmethod
    def of(cls, results: Tensors, tape: dict[str, Tensor]) -> "Forward":
        counts = results["counts"]
        # `bs.check` knows an adaptive solver by a read like this one.
        most = Counts._make(counts.reshape(-1, len(COUNTS)).amax(0).tolist())
        return cls(tape and {**tape, "taped": counts.select(-1, COUNTS["taped"])}, counts, most)


@functools.lru_cache(256)
def _capacities(field: str, batch: int) -> list[int]:
    return [0, 0]


def capacities(launches: Launches) -> tuple[list[int], int]:
    """Return how many steps and events such a solve needed last time, to be updated in place, and
    a guess of the events."""
    spec, scheduled = launches.form.spec, launches["at"].shape[-1] - 1
    needed = _capacities(spec.functions[0].graph.digest, spec.batch)
    scheduled *= bool(launches.form.settings.callbacks)
    is_open = "follows_steps" in spec.tensors or "follows_steps" in launches.tensors
    return needed, max(scheduled, 8, needed[1] * 5 // 4) if is_open else scheduled


def forward(settings: KernelSettings) -> Kernel:
    return Kernel("a solve", forward_kernel, settings)


def run_forward(
    launches: Launches, settings: KernelSettings, keeps_tape: bool
) -> tuple[dict[str, Tensor], Forward]:
    """Guess the sizes of the tape and the event log. If they were too small, solve again."""
    needed, events = capacities(launches)
    steps = _FIRST_STEPS + max(events, launches["at"].shape[-1])
    if launches.form.device.type != "cpu":  # There, memory that is never touched is still taken.
        rows = launches.form.spec.batch * (launches.groups or 1)
        step_bytes = (
            8 * len(TapeEntry._fields) + launches.form.spec.dtype.itemsize * launches.form.size
        )
        steps = min(steps, _FIRST_TAPE_BYTES // (rows * step_bytes))
    steps = max(steps, needed[0] * 3 // 2)
    while True:
        tape = launches.new_tape((steps + 1) * keeps_tape)  # It ends with the last state.
        results = launches.new_results(launches["saves"].shape[-1], events)
        launches(forward(settings), results | tape)
        run = Forward.of(results, tape)
        needed[:] = run.most.taped, run.most.events
        if run.most.taped * keeps_tape <= steps and run.most.events <= events:
            return results, run
        steps, events = needed


def run_replay(
    launches: Launches,
    settings: ReplaySettings,
    tangents: Tensors,
    order: int,
    most: Any,
    for_tape: bool,
) -> dict[tuple[str, int], Tensor]:
    """Return the outputs' highest derivative, or else every derivative of the tape."""
    form, sizes = launches.form, (0, 0) if for_tape else (launches["saves"].shape[-1], most.events)
    found = {(name, 2**order - 1): each for name, each in launches.new_outputs(*sizes).items()}
    for bits in range(1, 2**order):
        found["starts", bits] = launches.table(_DOUBLE, most.taped * for_tape)
        found["start_states", bits] = launches.table(
            form.spec.dtype, most.taped * for_tape, form.size
        )
    unread = form.absent._asdict() | {"starts": form.absent.times, "start_states": form.absent.ys}
    title = f"a solve's tangent of order {order}"
    launches(Kernel(title, replay_kernel, settings, (), order), {**unread, **tangents, **found})
    return found


def stiff_rates(
    launches: Launches, settings: ReplaySettings, stops: bool, saves: bool
) -> list[float]:
    """Return the rates at which the second and the third derivative in time fail, or zeros."""
    buffers = {
        "reads": send(np.array([[stops, saves]]), launches.form.device),
        "rates": launches.rows(_DOUBLE, 2),
    }
    launches(Kernel("a solve's test of stiffness", stiffness_kernel, settings), buffers)
    return buffers["rates"].view(-1, 2).amax(0).tolist()
