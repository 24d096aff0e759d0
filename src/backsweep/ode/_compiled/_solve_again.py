"""A derivative that a solve's own tape cannot give, from a new solve under `torch.func`.

The new solve runs the traced graphs, so it is of the user's functions as they were.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep.compiler import Function, KernelSpec
from backsweep.ode._compiled._kernels import COTANGENT, OTHER_EVENTS, POINT, Operands
from backsweep.ode._compiled._launch import Launches
from backsweep.ode._compiled._tracing import Roles
from backsweep.ode._compiled.bodies._problem import KernelSettings, with_functions
from backsweep.ode._host_sync import is_mapped
from backsweep.ode._indexing import RowFunction
from backsweep.ode._problem._definition import Problem
from backsweep.ode._problem._inspection._discontinuities import RULES
from backsweep.ode._solution import SolveError
from backsweep.ode._stepping._outputs import Outputs

_Named = Mapping[str, Tensor]

_HOLDING_TENSORS = ["clock", "stops", "saves", "tolerance", "schedules", "directions", "terminal"]
_HOLDING_TENSORS += ["follows_steps"]


@dataclasses.dataclass(slots=True)
class SolveAgain:
    """
    Attributes:
        problem: as it was set up, before any switch was found.
        functions: the user's own, of which the field may have had to hold switches since.
        solve: from a problem, `u0` and whether to compile.
    """

    problem: Problem
    functions: Sequence[Function]
    roles: Roles
    solve: Callable[[Problem, Tensor, bool], dict[str, Tensor]]

    @_torch.outside_vmaps()
    def __call__(
        self, launches: Launches, operands: Operands, wanted: Sequence[str], compile: bool
    ) -> Sequence[Tensor]:
        spec = launches.form.complete(launches.tensors, launches.groups)

        def solve(x: _Named) -> dict[str, Tensor]:
            return self.solve(self._problem(spec, x), x["u0"], compile)

        def derivative(x: _Named, operands: Operands, role: int = POINT + 1) -> Any:
            def next_order(own: _Named) -> Any:
                return derivative({**x, **own}, operands, role + 1)

            if role in operands:
                primals = {name: x[name].contiguous() for name in operands[role]}
                return torch.func.jvp(next_order, (primals,), (dict(operands[role]),))[1]
            if not wanted:
                return solve(x)
            point = {name: x[name] for name in wanted}
            found, vjp, *_ = torch.func.vjp(lambda own: solve({**x, **own}), point)
            given = {
                name: operands[COTANGENT].get(name, torch.zeros_like(y))
                for name, y in found.items()
            }
            if any(given[name].shape != y.shape for name, y in found.items()):
                raise SolveError(OTHER_EVENTS)
            return vjp(given)[0]

        arguments = dict(spec.tensors), {role: dict(own) for role, own in operands.items()}
        if spec.groups is None:
            found = derivative(*arguments)
        else:

            def dims(tensors: _Named) -> dict[str, int | None]:
                return {
                    x: 0 if each.ndim > launches.form.rank(x) else None
                    for x, each in tensors.items()
                }

            of_operands = {role: dims(own) for role, own in operands.items()}
            found = torch.vmap(derivative, (dims(spec.tensors), of_operands))(*arguments)
        return [found[name].clone() for name in wanted or Outputs._fields]

    def _problem(self, spec: KernelSpec, x: _Named) -> Problem:
        problem, settings = self.problem, cast(KernelSettings, spec.settings)
        parts = {name: getattr(problem, name) for name in _HOLDING_TENSORS}
        if any(isinstance(each, Tensor) and is_mapped(each) for each in _torch.tree_leaves(parts)):
            raise RuntimeError(
                "This derivative must solve again, which a compiled solve cannot do under a vmap "
                "over times or tolerances. Pass compile=False."
            )
        plain = _torch.tree_map(_constant, parts)
        plain["clock"] = plain["clock"]._replace(start=x["start"])
        plain["stops"] = plain["stops"]._replace(given=x["at"])
        plain["saves"] = plain["saves"]._replace(
            given=torch.where(x["saves"] < torch.inf, x["saves"], 0)
        )
        if problem.path is not None:
            plain["path"] = _torch.tree_map(_constant, problem.path)._replace(keys=x["keys"])
        values = {n: x[f"values{n + bool(settings.modes)}"] for n in problem.values}
        system = with_functions(
            problem.given, settings, self.roles, [_in_torch(each, x) for each in self.functions]
        )
        return dataclasses.replace(
            problem, values=values, plans=None, step_times=None, **plain
        ).with_functions(system)


def _constant(value: Any) -> Any:
    """The transforms of the first solve have ended, or are suspended."""
    return _torch.untransformed(value).detach() if isinstance(value, Tensor) else value


def _in_torch(function: Function, x: _Named) -> RowFunction:
    weights = [x[name] for name in function.weights]

    def apply_weight(operand: Tensor, node: Any) -> Tensor:
        return operand.matmul(weights[node.position])

    def call(*inputs: Tensor) -> Tensor:
        with _AsFunctions():
            results = function.graph(inputs, [x[name] for name in function.arguments], apply_weight)
        return results[0]

    return call


class _AsFunctions(TorchFunctionMode):
    """A graph calls ATen's operators, in which inspection would find no switch."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _torch.is_operator(function):
            name = function.__name__
            public = getattr(torch.nn.functional, name, None) if name in RULES else None
            function = getattr(torch, name, None) or public or function
        return function(*args, **kwargs or {})
