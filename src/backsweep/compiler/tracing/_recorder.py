"""One call of a function, recorded as ATen operations.

Only what depends on the inputs is recorded. Torch computes the rest as usual, with its graph,
and the results are captured. Dependence is followed by storage, so views need no rules and writes
through them are seen.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from backsweep import _torch
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operators import OperatorTraits, tensors_in, traits_of
from backsweep.compiler.tracing import _recording
from backsweep.compiler.tracing._captures import Provenance
from backsweep.compiler.tracing._custom_calls import Applied, run_backward
from backsweep.compiler.tracing._recording import DynamicScalar, RecordedOp, Recording, View
from backsweep.compiler.tracing._rewrites import REWRITES
from backsweep.compiler.tracing.effects._accessors import ARRAY
from backsweep.compiler.tracing.effects._reachability import TENSOR_QUERIES

MOST_OPERATIONS = 5_000

_TAKE_NUMBERS = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne"}
_TAKE_NUMBERS |= {"clamp", "clamp_min", "clamp_max", "fill", "masked_fill"}
_INDEX_POSITIONS = {"index": 1, "index_put": 1, "index_select": 2, "gather": 2}
_INDEX_POSITIONS |= {"scatter": 2, "scatter_add": 2}

# These read a tensor's values, or attach something to it, unseen by the dispatcher.
_ESCAPES = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_ESCAPES |= {Tensor.retain_grad, Tensor.__repr__, Tensor.__format__}
# A kernel would drop a hook on a node. One on a captured tensor would run once, not at each step.
_HOOKS = {Tensor.register_hook, Tensor.grad_fn.__get__}  # type: ignore[union-attr]
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_CONVERSIONS = {Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__index__}
_DETACHERS = {Tensor.detach, torch.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_EXPORTS = {Tensor.numpy, Tensor.__array__}
_QUERIES = {  # Some are methods, and the others properties.
    member if callable(member) else member.__get__: name
    for name, member in ((name, getattr(Tensor, name)) for name in TENSOR_QUERIES)
}
_WATCHED = _ESCAPES | _CONSTRUCTORS | _CONVERSIONS | _DETACHERS


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def can_require_grad(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _has_address(tensor: Tensor) -> bool:
    return _torch.is_plain(tensor) and tensor.layout == torch.strided


class Uninitialised(Unsupported):
    """The function has a lazy module, which one ordinary call would build."""


class _AbortRecording(BaseException):
    """Ends a call before an effect that could not be undone. `except Exception` lets it pass."""


class Recorder(_torch.DispatchMode):
    """Watches one call.

    Attributes:
        constants: the addresses of the storages that were made from no tensor's values, in order.
        reads: counts the reads into Python of values that do not depend on the inputs.
        drawn: counts the random draws.
        exported: the arrays that share an older tensor's memory, each with its first bytes.
        queries: those of `TENSOR_QUERIES` that were asked of what depends on the inputs.
        applied: the custom functions whose backward passes are recorded.
        run_backward: calls the backward pass of a custom function, which guards may watch.
    """

    rewrites = REWRITES
    refuses_hooks = False  # even on what does not depend on the inputs

    def __init__(self) -> None:
        super().__init__()
        self.captures: list[Tensor] = []
        self.numbers: list[float] = []
        self.applied: list[Applied] = []
        self.exported, self.queries = list[tuple[Any, bytes]](), set[str]()
        self.constants, self.reads, self.drawn = list[int](), 0, 0
        self.run_backward = lambda node, _, cotangents: run_backward(node, cotangents)
        self._written: list[int] = []  # addresses
        self.provenance = Provenance()
        self._ops: list[RecordedOp] = []
        self._storages: dict[int, int] = {}  # the numbers of those that depend on the inputs
        self._made: dict[int, Tensor] = {}  # kept alive, so that no address is used twice
        self._captured: set[int] = set()
        self._detached: set[int] = set()
        self._aliased: set[int] = set()  # copies here, which share their memory in an eager call
        self._visited: set[object] = set()  # autograd's nodes
        self._explained: set[object] = set()  # custom ones, whose backward pass is recorded too
        self._resolved: dict[int, Tensor] = {}  # lazy conjugates, by the ids of their copies
        self._refusal: str | None = None

    def record(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> Recording:
        """`inputs` are contiguous leaves. In grad mode they require a gradient if they can."""
        self._differentiates = torch.is_grad_enabled()
        self._inputs, given = inputs, tuple(map(self._define, inputs))
        try:
            with _FunctionWatcher(self), self:
                results = function(*inputs)
                self._finish(results)
        except Unsupported:
            raise
        except _AbortRecording as stop:
            raise (stop.__cause__ or Unsupported(self._refusal)) from None
        except Exception as error:
            if "leaf Variable" in str(error):
                self.refuse(
                    "it changes an input or its state in place; write h = h + x, not h += x"
                )
            raise Unsupported(self._refusal or f"it raised {error!r} when recorded") from error
        finally:
            self._undo_exported_writes()
        outputs = tuple(map(self._describe, results))
        if moved := {x.device for x in results if self.depends(x)} - {inputs[0].device}:
            self.refuse(f"it moves its result to {moved.pop()}")
        if self._refusal:
            raise Unsupported(self._refusal)
        return Recording(given, tuple(self._ops), outputs)

    def _finish(self, results: Sequence[Tensor]) -> None:
        with _torch.without_function_modes():
            self._check_histories(results)

    def _undo_exported_writes(self) -> None:
        for array, old in reversed(self.exported):
            if array.tobytes() != old:
                ARRAY.write(array, [old])
                self.refuse("it writes to a tensor that outlives the call, through NumPy")

    def guardable_since(self) -> Callable[[], bool]:
        """Return the test of whether what happens from now on reads no value into Python, and
        writes only to tensors that it makes of the inputs."""
        reads, writes, storages = self.reads, len(self._written), len(self._storages)
        return lambda: (
            self.reads == reads
            and all(
                self._storages.get(address, -1) >= storages for address in self._written[writes:]
            )
        )

    def refuse(self, reason: str) -> None:
        """Note the first reason. The call goes on, since a custom function may yet explain it."""
        self._refusal = self._refusal or reason

    def stop(self, reason: str) -> NoReturn:
        self.refuse(reason)
        raise _AbortRecording

    def outlives(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory is older than the call."""
        if not _has_address(tensor):
            return True
        return bool(tensor.numel()) and address_of(tensor) not in self._made

    def depends(self, tensor: Tensor) -> bool:
        if _has_address(tensor):
            return address_of(tensor) in self._storages
        self.refuse("it uses a sparse tensor, a tensor subclass or a torch.func transform")
        return False

    def note_detached(self, tensor: Tensor) -> None:
        if self.depends(tensor):
            self._detached.add(address_of(tensor))

    def subscript(self, tensor: Tensor, subscript: Any) -> Any:
        """`x[i]` for an `i` without axes, which torch would read into Python to make a view."""
        parts = subscript if type(subscript) is tuple else (subscript,)
        if not (all(map(_makes_view, parts)) and any(map(self.depends, tensors_in(parts)))):
            return NotImplemented
        shape = tensor[tuple(0 if isinstance(x, Tensor) else x for x in parts)].shape
        result = tensor[tuple(x.view(1) if isinstance(x, Tensor) else x for x in parts)]
        self._aliased |= {address_of(tensor), address_of(result)}
        return result.view(shape)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _torch.without_function_modes():  # They would take our own calls for the function's.
            return self._dispatch(operation, args, kwargs or {})

    def _dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(operation)
        if traits.is_random:
            self.stop(f"it draws random numbers, in {traits.name}")
        tensors = tensors_in([*args, *kwargs.values()])
        self._check_histories(tensors)
        if any(map(self.outlives, _written(operation, traits, args, kwargs))):
            self.stop(f"it writes to a tensor that outlives the call, by {traits.name}_")
        dependent = [tensor for tensor in tensors if self.depends(tensor)]
        for tensor in dependent:
            if tensor.requires_grad and tensor.is_leaf and not self._is_input(tensor):
                self.refuse("it calls requires_grad_ on a tensor that it detached")
        if traits.name == "lift_fresh":  # what `torch.tensor` makes
            self._made[address_of(args[0])] = args[0]
        if traits.is_view:
            result = operation(*args, **kwargs)
            return result if dependent else self.provenance.note(operation, args, kwargs, result)
        if self._refusal:
            result = operation(*args, **kwargs)
            self._made |= {address_of(x): x for x in tensors_in([result]) if _has_address(x)}
            return result
        is_constant = traits.reads_shape_only or not tensors
        self.reads += traits.has_data_dependent_shape
        if traits.writes:
            self._prepare_write(traits.name, tensors[0], bool(dependent), "out" in kwargs)
        if not dependent or traits.reads_shape_only:
            result = operation(*args, **kwargs)
            self.reads += not tensors_in([result])
            if not (traits.writes or dependent):
                self.provenance.note(operation, args, kwargs, result)
            for each in tensors_in([] if traits.writes else [result]):
                if each.layout == torch.strided:
                    self._made[address_of(each)] = each
                    self.constants += [address_of(each)] * is_constant
            return result

        if len(self._ops) >= MOST_OPERATIONS:  # Recording the rest would only take time.
            self.stop(f"it has more than {MOST_OPERATIONS:,} operations")
        arguments = tuple(self._argument(traits.name, args, i) for i in range(len(args)))
        keywords = tuple((name, self._describe(value)) for name, value in kwargs.items())
        result = operation(*args, **kwargs)
        if not (results := tensors_in([result])):
            self.refuse(f"it reads a tensor's value into Python, by {traits.name}")
        views = tuple(map(self._view if traits.writes else self._define, results))
        self._ops.append(RecordedOp(operation, arguments, keywords, views))
        if traits.name == "clone" and torch.is_grad_enabled() and _is_lazy(args[0]):
            self._resolved[id(result)] = args[0]
        return result

    def _is_input(self, tensor: object) -> bool:
        return any(tensor is each for each in self._inputs)

    def _prepare_write(self, name: str, target: Tensor, is_dependent: bool, has_out: bool) -> None:
        self._written.append(address := address_of(target))
        if has_out:
            self.refuse(f"it passes out= to {name}")
        elif address in self._captured or self._storages.get(address, 2**31) < len(self._inputs):
            self.refuse(f"it changes an input or a captured tensor in place, by {name}_")
        elif address in self._aliased:
            self.refuse(f"it changes x or x[i] in place, by {name}_, where it computes i")
        elif not is_dependent or not target.numel():
            return
        elif address in self._detached or (target.requires_grad and not torch.is_grad_enabled()):
            self.refuse(f"it changes a tensor behind autograd's back, by {name}_")
        elif address not in self._storages:
            whole = self._made[address]
            with enable_reentrant_dispatch():  # type: ignore[no-untyped-call, unused-ignore]
                before = self._describe(whole.clone())
            clone = torch.ops.aten.clone.default
            self._ops.append(RecordedOp(clone, (before,), (), (self._define(whole),)))

    def _define(self, tensor: Tensor) -> View:
        if address := address_of(tensor):
            self._made[address] = tensor
            self._storages.setdefault(address, len(self._storages))
        return self._view(tensor)

    def _view(self, tensor: Tensor) -> View:
        geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        storage = self._storages.get(address_of(tensor), -1)
        # Without gradients the flag is never read, so it is what lets one kernel serve both modes.
        flows = tensor.requires_grad if self._differentiates else can_require_grad(tensor)
        is_negated = tensor.is_conj() or tensor.is_neg()
        if tensor.is_complex() and tensor.is_neg():
            self.refuse("it uses a lazily negated complex tensor")
        return View(storage, *geometry, self._dtype(tensor.dtype), flows, is_negated)

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which a kernel holds such numbers."""
        return dtype

    def _argument(self, name: str, args: Sequence[Any], position: int) -> Any:
        value, first = args[position], args[0]
        if position == _INDEX_POSITIONS.get(name):
            return self._indices(value)
        is_promoted = type(value) is int and isinstance(first, Tensor) and can_require_grad(first)
        if name in _TAKE_NUMBERS and (type(value) is float or is_promoted):
            return self._number(value)
        if type(value) is complex:
            return _recording.ComplexScalar(self._number(value.real), self._number(value.imag))
        return self._describe(value)

    def _number(self, value: float) -> DynamicScalar:
        self.numbers.append(value)
        return DynamicScalar(len(self.numbers) - 1)

    def _indices(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._indices, value))
        if value is None or self.depends(value):
            return self._describe(value)
        self.reads += 1
        return _recording.StaticIndices(tuple(value.flatten().tolist()), value.shape, value.dtype)

    def _describe(self, value: Any) -> Any:
        # Torch resolves a lazy conjugate below autograd, in a copy that has lost its graph.
        if id(value) in self._resolved and not value.requires_grad:
            value = self._resolved[id(value)]
        if isinstance(value, Tensor):
            if self.depends(value):
                return self._view(value)
            if not self._refusal and value.numel():
                self._captured.add(address_of(value))
            self.captures.append(value)
            return _recording.Capture(len(self.captures) - 1, value.shape, self._dtype(value.dtype))
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        if isinstance(value, torch.dtype):
            return self._dtype(value)
        return _recording.StaticFloat(repr(float(value))) if isinstance(value, float) else value

    def _check_histories(self, tensors: Sequence[Tensor]) -> None:
        """The operations of a custom function's forward pass do not say what its backward does."""
        for tensor in tensors:
            if (node := tensor.grad_fn) in self._explained:
                continue
            if (custom := _torch.function_of(node)) is not None:
                culprit = f"the custom autograd function {custom.__name__}"
            elif node is not None and not _torch.is_builtin(node):
                culprit = "TorchScript, or an autograd function written in C++"
            else:
                continue
            if self.depends(tensor) or self._leads_to_input(node):
                self._refusal = f"it uses {culprit}"

    def _leads_to_input(self, start: Any) -> bool:
        self._visited.update(nodes := _torch.walk([start], stop=self._visited.__contains__))
        return any(self._is_input(_torch.leaf_of(node)) for node in nodes)


def _makes_view(index: object) -> bool:
    if isinstance(index, Tensor):
        return not index.ndim and index.dtype in (torch.int32, torch.int64)
    return type(index) in (int, slice) or index is None or index is Ellipsis


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.requires_grad and (tensor.is_conj() or tensor.is_neg())


def _written(operation: Any, traits: OperatorTraits, args: Any, kwargs: Any) -> list[Tensor]:
    if "batch_norm" in traits.name:  # Its schema does not tell of the running statistics.
        named = dict(zip(_torch.argument_names(operation), args, strict=False))
        if named.get("training", traits.writes):
            return tensors_in([named.get("running_mean"), named.get("running_var")])
    return tensors_in([kwargs.get("out", args[:1])]) if traits.writes else []


class _FunctionWatcher(TorchFunctionMode):
    """Tells the recorder of what never reaches the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function == _SET_DATA and is_lazy(args[0]):
            raise _AbortRecording from Uninitialised("it builds a lazy module")
        if function == _SET_DATA and self._recorder.outlives(args[0]):
            self._recorder.stop("it sets the .data of a tensor that outlives the call")
        elif function == _SET_DATA and any(map(self._recorder.depends, args)):
            self._recorder.stop("it sets a tensor's .data; write x + (new - x).detach()")
        elif function in _HOOKS and (
            self._recorder.refuses_hooks or self._recorder.depends(args[0])
        ):
            self._recorder.stop("it has a gradient hook, from register_hook, grad_fn or a module")
        elif function in _DETACHERS:
            self._recorder.note_detached(args[0])
        elif function in _QUERIES:
            # A custom function asks, to know what to save for its backward pass.
            is_saving = _QUERIES[function] == "requires_grad" and _torch.in_custom_forward()
            if not is_saving and _has_address(args[0]) and self._recorder.depends(args[0]):
                self._recorder.queries.add(_QUERIES[function])
        elif function in _WATCHED:
            self._recorder.reads += 1
            read = [*args, *kwargs.values()]
            if function in _CONSTRUCTORS:
                read = [each for each in read if isinstance(each, list | tuple)]
            if any(map(self._recorder.depends, tensors_in(read))):
                self._recorder.stop(f"it calls {function.__name__} on what its inputs decide")
        if function in _EXPORTS and self._recorder.outlives(args[0]):
            array = function(*args, **kwargs)
            self._recorder.exported.append((array, array.tobytes()))
            return array
        is_subscript = function is Tensor.__getitem__
        rewrite = (
            self._recorder.subscript if is_subscript else self._recorder.rewrites.get(function)
        )
        result = rewrite(*args, **kwargs) if rewrite else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result
