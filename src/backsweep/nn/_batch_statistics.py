"""Refusing a cell that mixes its rows, as batch statistics do, when rows end or start again.

The loop feeds ended rows copies of real steps, and runs the cell twice at a reset. Batch
statistics would count both.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep._devices import fork_rng
from backsweep._dynamo import dynamo_disabled
from backsweep._torch import is_exported, is_opaque_to_torch, tree_leaves, tree_map
from backsweep.compiler import Snapshot, Unsupported, outside_modes
from backsweep.nn._inputs._nested import tensors_of, where_rows

_Cell: TypeAlias = Callable[[Any, Any], Any]


class _Mixing(enum.Enum):
    NONE = enum.auto()
    HIDDEN = enum.auto()  # A value mixes rows, but cancels or is switched off before the results.
    SHOWN = enum.auto()


_verdicts: dict[Hashable, _Mixing] = {}  # of the probes, for each sequence of calls
_MAX_CACHED = 1024
_PLAIN = bool, int, str, type(None)
# How many random numbers these use up depends on the other rows' values.
_REJECTION_SAMPLERS = {"poisson", "binomial", "_standard_gamma", "_sample_dirichlet"}
# These bring a tensor's values into Python, or into a shape, where a branch can test them.
_READERS = {
    *("__bool__", "__int__", "__index__", "__float__", "__contains__", "__array__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *("nonzero", "argwhere", "unique", "masked_select"),
}
_CANNOT_RUN = RuntimeError, TypeError, ValueError, IndexError
_MIXES = "a statistic over the batch, or mixes its rows in another way"


def _argument(args: Any, kwargs: Any, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _refuse(statistic: str) -> NoReturn:
    raise ValueError(
        f"The cell uses {statistic}, which would count padding, and count twice at a reset. Use "
        "layer norm, or batch norm in eval mode. Or pass rows that all start and end together, "
        "without lengths=, reset= or packing."
    )


class _BatchNormGuard(TorchFunctionMode):
    """Refuses batch norm before it can update its running statistics."""

    def __init__(self, has_extra_rows: Callable[[], bool]) -> None:
        super().__init__()
        self.has_extra_rows = has_extra_rows
        self.counter: Tensor | None = None  # A module counts the batch just before the call.

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_batch_norm = getattr(function, "__name__", "") == "batch_norm"
        if is_batch_norm and _argument(args, kwargs, 5, "training") and self.has_extra_rows():
            if self.counter is not None and _argument(args, kwargs, 1, "running_mean") is not None:
                self.counter.sub_(1)
            _refuse("batch norm in train mode")
        if function is Tensor.add_ and args[0].dtype == torch.int64 and not args[0].ndim:
            self.counter = args[0]
        return function(*args, **kwargs)


class _CallTrace(TorchFunctionMode):
    """A cell's calls of torch. Running those again repeats none of the cell's side effects."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs, self.batch = inputs, inputs[0].shape[0]
        self.calls: list[tuple[Any, Any, Any, list[Tensor]]] = []
        self.reads_values = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        self.reads_values |= getattr(function, "__name__", "") in _READERS
        if (made := _tensors_in(result)) or function is Tensor.__setitem__:
            self.calls.append((function, args, kwargs or {}, made))
        return result

    def key(self, outputs: list[Tensor]) -> Hashable:
        numbers: dict[int, int] = {}

        def describe(value: Any) -> Hashable:
            if isinstance(value, Tensor):
                return numbers.setdefault(id(value), len(numbers)), value.shape, value.dtype
            if isinstance(value, tuple | list):
                return tuple(map(describe, value))
            if isinstance(value, slice):
                return describe((value.start, value.stop, value.step))
            if isinstance(value, float):  # A schedule may change it a little at each call.
                return float, value and math.frexp(value)[1]
            return value if isinstance(value, _PLAIN) else type(value).__name__

        calls = [(getattr(f, "__name__", ""), a, [*k.items()], y) for f, a, k, y in self.calls]
        return describe((self.inputs, calls, outputs))

    def mixing(self, outputs: list[Tensor], has_values: bool = True) -> _Mixing:
        """Whether the first or the last row of `outputs` changes with the other rows."""
        if self.batch < 2:
            return _Mixing.NONE
        try:
            if (found := _verdicts.get(key := self.key(outputs))) is None:
                found = self._with_calls_that_run(self._on_probes, outputs)
                if len(_verdicts) >= _MAX_CACHED:
                    _verdicts.clear()
                _verdicts[key] = found
            if found is _Mixing.HIDDEN and has_values:
                return self._with_calls_that_run(self._on_real_values, outputs)
        except _CANNOT_RUN:  # An outer `vmap` does not let values be compared.
            return _Mixing.NONE
        return found

    def _with_calls_that_run(
        self, check: Callable[[list[Tensor]], _Mixing], outputs: list[Tensor]
    ) -> _Mixing:
        """Repeat `check` until it drops no call, so that the runs it compares are alike."""
        while True:
            count, found = len(self.calls), check(outputs)
            if len(self.calls) == count:
                return found

    def _on_probes(self, outputs: list[Tensor]) -> _Mixing:
        """Run on random probes, since zeros in the real values could hide a dependence."""
        rows = torch.arange(self.batch, device="cpu")
        self._run([], rows < 0, 0)  # A dropped call's tensors may be of no use outside its `vmap`.
        tensors = [*outputs, *(each for *_, made in self.calls for each in made)]
        plain, rest, but_last, first = (
            self._run(tensors, changed, 0)
            for changed in (rows < 0, rows > 0, rows < self.batch - 1, rows == 0)
        )
        for i in range(len(outputs)):
            if (
                _differ(plain[i][0], rest[i][0]).any()
                or _differ(plain[i][-1], but_last[i][-1]).any()
            ):
                return _Mixing.SHOWN
        for before, by_rest, by_first in zip(plain, rest, first, strict=True):
            if not before.shape == by_rest.shape == by_first.shape:
                return _Mixing.HIDDEN
            of_rest, of_first = _differ(before, by_rest), _differ(before, by_first)
            has_rows = before.shape[:1] == (self.batch,)
            is_permuted = has_rows and of_rest[0].any() and not of_first[0].any()
            if is_permuted or (of_rest & of_first).any():
                return _Mixing.HIDDEN
        return _Mixing.NONE

    def _on_real_values(self, outputs: list[Tensor]) -> _Mixing:
        """Whether a row's results differ from those in a batch of its own copies."""
        rows = torch.arange(self.batch, device="cpu")
        plain = self._run(outputs, rows < 0, 0, probes=False)
        for row in 0, self.batch - 1:
            pairs = zip(plain, self._run(outputs, rows != row, row, probes=False), strict=True)
            # Real values may be large, and so round more than the probes do.
            if any(_differ(before[row], after[row], 0.5).any() for before, after in pairs):
                return _Mixing.SHOWN
        return _Mixing.HIDDEN

    def _run(
        self, wanted: list[Tensor], changed: Tensor, source: int, probes: bool = True
    ) -> list[Tensor]:
        """Return the values of `wanted` with other inputs in the rows `changed`, booleans [B].

        A call that cannot run again, such as `autograd.grad`, is dropped. Its results are then
        constants, and the other calls are still checked.

        Args:
            source: the row whose values those take, unless they are random probes.
        """
        generator, device = torch.Generator().manual_seed(0), self.inputs[0].device
        values: dict[int, Tensor] = {}

        def value_of(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return None if isinstance(leaf, torch.Generator) else leaf
            if id(leaf) not in values:
                value = leaf.detach().clone()
                if probes and leaf.is_floating_point():
                    value = 0.1 + 0.3 * torch.rand(leaf.shape, generator=generator, device="cpu")
                    value = (value / max(leaf.shape[1:].numel(), 1)).to(leaf)
                values[id(leaf)] = value
            return values[id(leaf)]

        with torch.no_grad(), fork_rng([device]):
            for leaf in {id(each): each for each in self.inputs}.values():
                if (value := value_of(leaf)).shape[:1] == (self.batch,):
                    is_probe = probes and value.is_floating_point()
                    other = 4 * value + 0.5 if is_probe else value[source].expand_as(value)
                    values[id(leaf)] = where_rows(changed, other, value)
            calls, self.calls = self.calls, []
            for call in calls:
                function, args, kwargs, made = call
                is_sampler = getattr(function, "__name__", "") in _REJECTION_SAMPLERS and args
                with contextlib.suppress(*_CANNOT_RUN):
                    args, kwargs = tree_map(value_of, (args, kwargs), is_leaf=is_opaque_to_torch)
                    result = args[0].clone() if is_sampler else function(*args, **kwargs)
                    values.update(zip(map(id, made), _tensors_in(result), strict=True))
                    self.calls.append(call)
            return list(map(value_of, wanted))


def _differ(first: Tensor, second: Tensor, digits: float = 0.7) -> Tensor:
    """Compare elements, to the fraction `digits` of their dtype's digits."""
    noise = torch.finfo(first.dtype).eps ** digits if first.is_floating_point() else 1e-4
    return ~torch.isclose(first, second, noise, noise, equal_nan=True)


def _tensors_in(result: object) -> list[Tensor]:
    listed = result if isinstance(result, tuple | list) else [result]
    return [each for each in listed if isinstance(each, Tensor)]


def _check_traced(inputs: list[Tensor], calls: list[Any], outputs: list[Tensor]) -> None:
    try:
        mixing = outside_modes(_traced_mixing, inputs, calls, outputs)
    except Exception:  # A call cannot run outside its graph, or a size depends on values.
        return
    if mixing is _Mixing.SHOWN:
        _refuse(_MIXES)


def _traced_mixing(inputs: list[Tensor], calls: list[Any], outputs: list[Tensor]) -> _Mixing:
    """A tracer's tensors have no values, so its calls are run on probes alone."""
    from backsweep._torch._traced_calls import with_zeros

    given, calls, outputs = with_zeros((inputs, calls, outputs))
    trace = _CallTrace(given)
    trace.calls = calls
    for each in tree_leaves([args for _, args, *_ in calls]):
        # It may be the first index in `h[rows, columns]`.
        is_index = isinstance(each, Tensor) and each.dtype == torch.int64
        if is_index and each.shape[:1] == (trace.batch,) and all(each is not x for x in given):
            each.transpose(0, -1).copy_(torch.arange(trace.batch))
    return trace.mixing([x for x in outputs if x.shape[:1] == (trace.batch,)], has_values=False)


class RowCheck:
    """Watches the steps of one call of a layer for mixed rows.

    A cell may take another branch once it has a state, so two steps are always checked. The rest
    are too, if those two show that a later one could differ.

    Args:
        has_extra_rows: whether mixing would matter. It may wait for the device.
    """

    def __init__(self, cell: object, steps: int, has_extra_rows: Callable[[], bool]) -> None:
        self._cell, self._steps, self._has_extra_rows = cell, steps, has_extra_rows
        self._checks_all = False

    def around(self, call: _Cell, step: int, in_graph: bool) -> _Cell:
        """Return what to run at `step` in place of `call`.

        Args:
            in_graph: whether the loop is being compiled. After a graph break, only its callees are.
        """
        if step >= 2 and not self._checks_all:
            return call
        check = self._traced if in_graph or is_exported() else self._eager
        return functools.partial(check, call, step)

    def _traced(self, call: _Cell, step: int, x: Any, state: Any) -> Any:
        if not self._has_extra_rows():
            return call(x, state)
        # Imported while tracing, since that imports Dynamo, which takes seconds.
        from backsweep._torch._traced_calls import inspect_calls

        inputs = tensors_of((x, state))
        if torch.compiler.is_dynamo_compiling():
            start = inputs[0].detach()
            with _BatchNormGuard(self._has_extra_rows):
                result = call(x, state)
            inspect_calls(_check_traced, start, inputs, tensors_of(result))
            return result
        with _CallTrace(inputs) as calls, _BatchNormGuard(self._has_extra_rows):
            result = call(x, state)
        _check_traced(inputs, calls.calls, tensors_of(result))
        return result

    @dynamo_disabled  # After a graph break, the compiler would try to trace `_CallTrace`.
    def _eager(self, call: _Cell, step: int, x: Any, state: Any) -> Any:
        # Not at the first step, which may fill a cache or build a lazy module.
        has_changed = _watch_python_state(self._cell) if step == 1 and self._steps > 2 else None
        calls = _CallTrace(tensors_of((x, state)))
        with calls, _BatchNormGuard(self._has_extra_rows):
            result = call(x, state)
        outputs = [each for each in tensors_of(result) if each.shape[:1] == (calls.batch,)]
        mixing = calls.mixing(outputs)
        if mixing is _Mixing.SHOWN and self._has_extra_rows():
            _refuse(_MIXES)
        if not self._checks_all and self._steps > 2:
            may_change = mixing is _Mixing.HIDDEN or calls.reads_values
            may_change = may_change or (has_changed is not None and has_changed())
            self._checks_all = may_change and self._has_extra_rows()
        return result


def _watch_python_state(cell: object) -> Callable[[], bool]:
    """Return a test of whether `cell` has since changed anything that it could count steps by.

    A tensor does not count: to act on one, the cell must read it or compute with it.
    """
    try:
        snapshot = Snapshot([cell])
    except Unsupported:
        return lambda: True
    return lambda: any(
        len(change.old) != len(change.new)
        or any(
            old is not new and not isinstance(new, Tensor)
            for old, new in zip(change.old, change.new, strict=True)
        )
        for change in snapshot.changes()
    )
