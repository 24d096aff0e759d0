"""One compiled solve: it runs, keeps its tape, and gives any derivative along that.

Its tensors are plain, and may have an axis of groups in front. `_rules.py` joins it to autograd.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._warnings import warn_slow_path
from backsweep.compiler import Unsupported
from backsweep.ode._adjoints._interpolating import ADVICE
from backsweep.ode._adjoints._node import refuse_nan
from backsweep.ode._autodiff._implicit_function import HIGHEST_ORDER
from backsweep.ode._compiled._checkpoints import Checkpointed
from backsweep.ode._compiled._directions import Directions
from backsweep.ode._compiled._launch import (
    Form,
    Forward,
    Kernel,
    Launches,
    Tensors,
    run_forward,
    run_replay,
    stiff_rates,
)
from backsweep.ode._compiled.bodies._backward import backward_kernel
from backsweep.ode._compiled.bodies._forward import COUNTS
from backsweep.ode._compiled.bodies._interpolating import interpolating_kernel
from backsweep.ode._compiled.bodies._taped_step import ReplaySettings
from backsweep.ode._host_sync import first_row
from backsweep.ode._problem._stiffness import stiff_limit
from backsweep.ode._problem._time_derivatives import ADAPTIVE
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._outputs import Outputs

# The roles of a derivative's operands. Its directions count from 1.
GROUP, COTANGENT, POINT = -2, -1, 0
Operands: TypeAlias = Mapping[int, Mapping[str, Tensor]]  # by role and name

OTHER_EVENTS = (
    "A second derivative solves again with more care, and has met other events, or a crossing "
    "without a slope. One must be about to appear, so there is no such derivative. Move the "
    "parameters or the span a little, or tighten rtol and atol."
)
_LOG = {"times", "before", "after", "callback", "rate", "fired"}
_ROUGH = 1e-3  # the tolerance of a solve that only finds points to measure scales at
_TIMES = {"start", "at", "saves"}


class Plan(NamedTuple):
    """How solves of one form are run and differentiated.

    Attributes:
        is_wanted: whether any derivative may be.
        checkpoints: the most to keep, or None for the whole tape.
        passes_kinks: whether the steps pass over kinks, which only first derivatives may.
    """

    form: Form
    directions: Directions
    is_wanted: bool
    is_mapped: bool
    is_interpolating: bool
    checkpoints: int | None
    passes_kinks: bool
    refuses_nan: bool
    keeps_step_times: bool

    @property
    def constant_results(self) -> list[str]:
        """The names of those that have no derivative, in the order of a mapped solve's."""
        optional = ["fired"] * bool(self.form.widest) + ["step_times"] * self.keeps_step_times
        return ["valid", "callback", "rate", "counts", "totals", *optional, "group"]


class SolveKernels:
    """
    Args:
        tensors: the solve's own. `solve` is given those that are differentiated or mapped again.
        again: from the solve's tensors, operands, what is wanted and whether to compile, to that
            derivative of a new solve.

    Attributes:
        constants: the results without derivatives, unless they are mapped.
        most: the largest of each count.
    """

    def __init__(
        self, plan: Plan, tensors: Tensors, again: Callable[..., Sequence[Tensor]]
    ) -> None:
        self.plan, self._again, self._launches = plan, again, Launches(plan.form, tensors, None)
        self._scales: Mapping[str, Tensor] = {}
        self._second: Forward | None = None

    def rank(self, role: int, name: str) -> int:
        return 0 if role == GROUP else self.plan.form.ranks[name]

    def solve(self, inputs: Tensors) -> tuple[Tensor, ...]:
        """Return the `Outputs`, and then any constant results that are mapped."""
        plan, tensors = self.plan, {**self._launches.tensors, **inputs}
        for name, each in tensors.items():
            # The copies keep a derivative right, whatever happens to the weights before it.
            is_copied = plan.is_wanted and name[:7] == "capture"
            tensors[name] = _copy(each) if is_copied else each.detach() if name in inputs else each
        groups = self._groups({POINT: inputs}) if plan.is_mapped else None
        self._launches = Launches(plan.form, _in_memory(tensors), groups)

        order = plan.form.settings.tangent_order
        self._zeros = plan.directions.zeros_to_report(tensors) if order else {}
        if may_hide := order and plan.directions.may_hide(tensors):
            rough = self._launches["rtol"].clamp(min=_ROUGH)
            tape = self._run(1, plan.checkpoints, rtol=rough)[1].tape or self._checkpointed.sample()
            self._scales = plan.directions.scales(plan.form.complete(tensors, groups), tape)
        results, self._forward = self._run(order, plan.checkpoints)
        self.most = self._forward.most
        if self._zeros:
            plan.directions.expects_zeros = bool(self.most.has_zeros)
            if self.most.has_zeros and not may_hide:
                return self.solve(inputs)
        if results["times"].shape[-2] > self.most.events:
            # Autograd forbids changing in place a view that a custom function returned.
            axis = int(groups is not None)
            for name in _LOG & results.keys():
                results[name] = results[name].narrow(axis, 0, self.most.events).detach()
        if plan.keeps_step_times:
            results["step_times"] = _step_times(self._forward)
        outputs = tuple(results.pop(name) for name in Outputs._fields)
        if groups is None:
            self.constants = results
            return outputs
        results["group"] = torch.arange(groups, device=plan.form.device)
        return *outputs, *(results[name] for name in plan.constant_results)

    def _groups(self, operands: Operands) -> int | None:
        for role, own in operands.items():
            for name, each in own.items():
                if each.ndim > self.rank(role, name):
                    return len(each)
        return None

    def _run(
        self, order: int, checkpoints: int | None = None, **changed: Tensor
    ) -> tuple[dict[str, Tensor], Forward]:
        launches = self._launches.with_tensors(
            self.plan.directions.rows(order, self._scales) | self._zeros | changed
        )
        settings = self.plan.form.settings
        if order != settings.tangent_order:
            settings = settings._replace(tangent_order=order)
        if checkpoints is None:
            return run_forward(
                launches, settings, self.plan.is_wanted or self.plan.keeps_step_times
            )
        self._checkpointed = Checkpointed(launches, settings, checkpoints)
        return self._checkpointed.run()

    def derivative(
        self, operands: Operands, order: int, wanted: Sequence[str]
    ) -> tuple[Tensor, ...]:
        """Return the tangent in `order` directions, or the gradients of it that are `wanted`."""
        groups, index = self._groups(operands), operands.get(GROUP, {}).get("group")
        launches = Launches(self.plan.form, self._in_groups(self._launches.tensors, index), groups)
        read = {
            role: _in_memory(own) for role, own in operands.items() if role not in (POINT, GROUP)
        }
        if order + bool(wanted) > 1 and self.plan.passes_kinks:
            return tuple(self._again(launches, read, wanted, True))
        try:
            return self._in_kernels(launches, index, read, order, wanted)
        except Unsupported as obstacle:
            found = tuple(self._again(launches, read, wanted, False))
            message = f"This derivative of a compiled solve ran eagerly, because {obstacle}."
            warn_slow_path(message)
            return found

    def _in_groups(self, tensors: Tensors, index: Tensor | None) -> Tensors:
        """`index` has the solve's group for each of a derivative's."""
        if index is None:
            return tensors
        return {
            x: each[index] if each.ndim > self.plan.form.rank(x) else each
            for x, each in tensors.items()
        }

    def _in_kernels(
        self,
        launches: Launches,
        index: Tensor | None,
        operands: Operands,
        order: int,
        wanted: Sequence[str],
    ) -> tuple[Tensor, ...]:
        total = order + bool(wanted)
        whole, _, most = self._for_second_order() if total > 1 else self._forward
        tape = self._in_groups(whole, index)
        settings = ReplaySettings(self.plan.form.for_replay, total)
        if not order:
            has_times = settings.solve.monitored or _TIMES.intersection(wanted)
            settings = settings._replace(has_times=bool(has_times))
            return self._adjoint(launches, settings, tape, operands[COTANGENT], {}, wanted)

        taped, directions = launches.with_tensors(tape), [operands[n + 1] for n in range(order)]
        if total > 1:
            varied = [*directions, wanted][:total]
            settings = settings._replace(moves=_moves(taped, settings, varied, most.roots > 0))
        tangents = {
            (name, 1 << n): own[name] for n, own in enumerate(directions) for name in sorted(own)
        }
        found = run_replay(taped, settings, tangents, order, most, for_tape=bool(wanted))
        if not wanted:
            return tuple(found[name, 2**order - 1] for name in Outputs._fields)
        has_times = settings.solve.monitored or any(_TIMES.intersection(x) for x in directions)
        for bits in range(1, 2**order):
            tangents["states", bits] = found["start_states", bits]
            tangents |= {("starts", bits): found["starts", bits]} if has_times else {}
        return self._adjoint(launches, settings, tape, operands[COTANGENT], tangents, wanted)

    def _adjoint(
        self,
        launches: Launches,
        settings: ReplaySettings,
        tape: Tensors,
        cotangents: Tensors,
        tangents: Tensors,
        wanted: Sequence[str],
    ) -> tuple[Tensor, ...]:
        plan, order, gradients = self.plan, settings.order - 1, launches.new_gradients(wanted)
        given = zip(Outputs._fields, plan.form.absent, strict=True)
        buffers: dict[Any, Tensor] = {
            f"of_{x}": cotangents.get(x, zero) for x, zero in given
        } | gradients
        if order:
            buffers |= {**tangents, **{(name, 2**order - 1): x for name, x in gradients.items()}}
        body = interpolating_kernel if plan.is_interpolating else backward_kernel
        if plan.is_interpolating:
            buffers |= plan.directions.rows(1, self._scales)
            buffers["failed_at"] = launches.rows(torch.float64)
        title = f"a solve's adjoint of order {order + 1}" if order else "a solve's gradient"
        kernel = Kernel(
            title, body, settings, tuple(x for x in wanted if x in plan.form.captures), order
        )

        found, device = dict[str, Tensor](), plan.form.device
        for segment, is_first in [(tape, True)] if tape else self._checkpointed.segments():
            own = {"starts": segment["steps"].select(-1, 0), "is_first": _flag(is_first, device)}
            more = launches(kernel, {**buffers, **segment, **own})
            found = {name: found[name] + each for name, each in more.items()} if found else more
            if plan.is_interpolating:
                _refuse_failure(launches, buffers["failed_at"])
            buffers |= {"of_t": gradients["of_start"], "of_u": gradients["of_u0"]}

        def gradient(name: str) -> Tensor:
            if name != "start" and f"of_{name}" in gradients:
                return gradients[f"of_{name}"]
            groups = gradients["of_start"].shape[:-1]
            shape = *groups, *launches[name].shape[-self.rank(POINT, name) :]
            if name == "start":
                return gradients["of_start"].unsqueeze(-1).sum_to_size(shape).clone()
            # What only `again` reads needs a zero, or a second backward pass would not reach it.
            return launches[name].new_zeros(shape)

        results = tuple(found[name] if name in found else gradient(name) for name in wanted)
        # Each `equal` is quicker on a CPU, and would be a wait on a GPU.
        if plan.refuses_nan and not (
            device.type == "cpu" and all(map(torch.equal, results, results))
        ):
            refuse_nan(results, cotangents.values())
        return results

    def _for_second_order(self) -> Forward:
        """Second derivatives need the times of kinks. And they move faster than first ones where
        some of those vanish, as at rest or where a parameter is zero. Then they need more steps."""
        if self._second is None:
            launches, second, changed = self._launches, self._forward, {}
            if self.plan.form.settings.modes and not launches["timed"].all():
                changed["timed"] = torch.ones_like(launches["timed"])
            is_degenerate = self.most.is_at_rest or self.plan.directions.has_zeros(launches.tensors)
            if self.plan.form.settings.tangent_order and (is_degenerate or changed):
                second = self._run(1 + is_degenerate, None, **changed)[1]
                columns = [COUNTS["events"], COUNTS["status"]]
                if not torch.equal(*(x.counts[..., columns] for x in (self._forward, second))):
                    raise SolveError(OTHER_EVENTS)
            self._second = second
        return self._second


@functools.cache
def _flag(value: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False), _torch.outside_func_transforms():
        return torch.tensor([value], device=device)


def _step_times(run: Forward) -> Tensor:
    """Return when each row's steps begin, [B, N], and then infinity."""
    times = run.tape["steps"][..., : run.most.taped + 1, :, 0].mT
    slots = torch.arange(times.shape[-1], device=times.device)
    return torch.where(slots < run.tape["taped"].unsqueeze(-1), times, torch.inf)


def _moves(
    taped: Launches, settings: ReplaySettings, varied: Sequence[Collection[str]], has_roots: bool
) -> bool:
    """Whether a derivative is above the first in a time. Raise if it would be wrong."""
    times, method = [_TIMES.intersection(each) for each in varied], settings.solve.method
    order = len(varied) if has_roots else sum(map(bool, times))
    if order < 2 or settings.solve.noise:
        return False
    if not method.is_adaptive:
        if any(times) or order > method.dense_order:
            raise Unsupported("with fixed steps, higher derivatives in a time have no kernel")
        return False
    limit = ADAPTIVE
    if order <= HIGHEST_ORDER:
        stops, saves = (any(name in each for each in times) for name in ("at", "saves"))
        limit = stiff_limit(stiff_rates(taped, settings._replace(order=1), stops, saves))
    if order > limit.order:
        raise RuntimeError(limit.message)
    return True


def _copy(tensor: Tensor) -> Tensor:
    """A tensor that the rows share stays so."""
    return tensor.clone() if tensor.stride(0) else tensor[:1].clone().expand_as(tensor)


def _in_memory(tensors: Tensors) -> Tensors:
    """Autograd's zeros may have no memory, and a negation may be lazy."""
    if _torch.are_in_memory(tensors.values()):
        return tensors
    return {name: each.clone() for name, each in tensors.items()}


def _refuse_failure(launches: Launches, times: Tensor) -> None:
    if not times.isnan().all():
        times = torch.where(times.isnan(), -torch.inf, times).view(-1, times.shape[-1]).amax(0)
        row, t = first_row(times > -torch.inf, times * launches["direction"])
        raise SolveError(f"The backward pass failed for sample {row} at t = {t:.9g}. {ADVICE}")
