"""One call of a user's function, as the list of its calls of torch.

A trace holds no tensor, so it is the key under which its analyses are cached. Those run its calls
again on made-up values, and so never disturb the user's code or depend on the state at hand.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep._devices import fork_rng
from backsweep._dynamo import force_eager
from backsweep.ode._inputs._knots import is_at_stops

# These take a tensor's values into Python.
READS = {"item", "tolist", "numpy", "array", "dlpack", "data_ptr", "float_of", "int_of", "bool_of"}
READS |= {"is_nonzero", "equal", "allclose", "contains"}

_ALIASES = {
    "__float__": "float_of", "__int__": "int_of", "__index__": "int_of", "__bool__": "bool_of",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
    "mod": "remainder", "imod": "remainder", "floordiv": "floor_divide", "divide": "div",
    "ifloordiv": "floor_divide", "fix": "trunc", "sgn": "sign", "arctan2": "atan2", "clip": "clamp",
    "absolute": "abs", "multiply": "mul", "subtract": "sub",
}  # fmt: skip
_CONSTANTS = int, float, complex, str, torch.dtype, torch.device, torch.memory_format, torch.layout

Branch: TypeAlias = tuple[int, ...]  # the booleans and integers that Python has read so far
CallSite: TypeAlias = tuple[Branch, str, int]  # a branch, a name, and its count of calls so far


@functools.lru_cache(1024)
def _canonical(name: str) -> str:
    bare = name.partition(".")[0].strip("_")
    return _ALIASES.get(name) or _ALIASES.get(bare, bare)


def name_of(function: Any) -> str:
    """Return one name for a function, its method, its operator and their forms in place."""
    return _canonical(getattr(function, "__name__", ""))


class SiteCounter:
    """Names each call in the same way whenever the function takes the same branches."""

    def __init__(self) -> None:
        self.branch: Branch = ()
        self._counts = collections.Counter[str]()

    def enter(self, name: str) -> CallSite:
        self._counts[name] += 1
        return self.branch, name, self._counts[name]

    def leave(self, name: str, result: Any) -> None:
        if name in READS and name != "data_ptr" and isinstance(result, int):
            self.branch += (result,)


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A tensor, by its place in the trace."""

    number: int


@dataclass(frozen=True, slots=True)
class _Packed:
    kind: type
    items: tuple[Any, ...]


class TensorInfo(NamedTuple):
    """What is kept of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: int  # the number of the first tensor in its memory
    is_given: bool  # not made by a traced call
    content: bytes | None  # of given integers and booleans, which may be indices


class TorchCall(NamedTuple):
    function: Any
    site: CallSite
    args: Any
    kwargs: Any
    operands: tuple[int, ...]
    results: tuple[int, ...]  # with the target of a write
    is_hidden: bool  # in TorchScript, a transform or a checkpoint, where no mode can change it
    is_custom: bool  # in the forward pass of a custom autograd function
    is_trained: bool  # An operand is being differentiated.
    is_at_stops: bool  # It is a search whose result changes only where a step ends.

    @property
    def name(self) -> str:
        return self.site[1]

    def arguments(self, value_of: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any]]:
        def unpack(value: Any) -> Any:
            if isinstance(value, _Packed):
                items = map(unpack, value.items)
                return slice(*items) if value.kind is slice else value.kind(items)
            return value_of(value.number) if isinstance(value, TensorRef) else value

        return list(map(unpack, self.args)), {key: unpack(value) for key, value in self.kwargs}

    def run(self, values: dict[int, Tensor]) -> None:
        args, kwargs = self.arguments(values.__getitem__)
        result = self.function(*args, **kwargs)
        values.update(zip(self.results, _results(self.name, args, result), strict=True))


@dataclass(frozen=True)
class CallTrace:
    """The first tensors are the inputs: `t`, `u`, and perhaps an affect's values."""

    inputs: int
    tensors: tuple[TensorInfo, ...]
    calls: tuple[TorchCall, ...]
    result: int
    branch: Branch
    is_replayable: bool
    has_effects: bool  # It draws random numbers, or writes more than a count to an older tensor.
    fills_with_graph: bool
    is_random: bool
    writes_older: bool  # even a count

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.tensors, self.calls))

    def __hash__(self) -> int:
        return self._hash

    def made_up(self, numbers: Sequence[int] | None = None) -> dict[int, Tensor]:
        """Return the same generic values each time, by default for the given tensors."""
        generator, values = torch.Generator().manual_seed(0), {}
        if numbers is None:
            numbers = [number for number, each in enumerate(self.tensors) if each.is_given]
        for number in numbers:
            shape, dtype, device, *_, content = self.tensors[number]
            value = torch.zeros(shape, dtype=dtype, device="cpu")
            if content:
                value = torch.frombuffer(bytearray(content), dtype=dtype).view(shape)
            elif dtype.is_floating_point or dtype.is_complex:
                value.uniform_(0.5, 1, generator=generator)
                value /= 1 if number < self.inputs else max(value.shape[1:].numel(), 1)
            values[number] = value.to(device)
        return values

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Leave the caller's transforms, graph and random streams alone."""
        with (
            _torch.outside_func_transforms(),
            torch.inference_mode(False),
            torch.no_grad(),
            fork_rng([self.tensors[0].device]),
        ):
            yield


def _results(name: str, args: Sequence[Any], result: Any) -> list[Tensor]:
    if name == "setitem":
        return [args[0]]
    listed = result if isinstance(result, tuple | list) else [result]
    return [each for each in listed if isinstance(each, Tensor)]


def _is_trained(tensor: Tensor, is_operator: bool) -> bool:
    if _torch.in_dual_level() and "Vmap" not in _torch.func_transforms()[-1:]:
        if is_operator:  # It may be called below autograd, where no tangent can be asked for.
            return tensor.dtype.to_real().is_floating_point
        return tensor.requires_grad or _torch.unpack_dual(tensor)[1] is not None
    return tensor.requires_grad


def _address(tensor: Tensor) -> int:
    data = _torch.untransformed(tensor)
    has_memory = _torch.is_plain(data) and data.layout == torch.strided and data.numel()
    return data.untyped_storage().data_ptr() if has_memory else id(tensor)


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.entries, self.tensors = list[TensorInfo](), list[Tensor]()
        self.calls: list[TorchCall] = []
        self.sites, self.is_replayable = SiteCounter(), True
        self.has_built = False  # a lazy module
        self._numbers: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._depth = len(_torch.func_transforms())
        self._was_custom = _torch.in_custom_forward()
        self._had_hooks = _torch.has_saved_tensor_hooks()

    def number(self, tensor: Tensor, is_given: bool = True) -> int:
        if (number := self._numbers.get(id(tensor))) is None:
            number = self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)  # so that no id or address is used twice
            content, is_inexact = None, tensor.is_floating_point() or tensor.is_complex()
            if is_given and tensor.layout != torch.strided:
                self.is_replayable = False
            elif is_given and not is_inexact and _torch.is_plain(tensor):
                with _torch.outside_func_transforms():
                    content = tensor.numpy(force=True).tobytes()
            storage = self._storages.setdefault(_address(tensor), number)
            kind = tuple(tensor.shape), tensor.dtype, tensor.device
            self.entries.append(TensorInfo(*kind, storage, is_given, content))
        return number

    def _pack(self, value: Any, operands: list[int]) -> Any:
        if is_lazy(value):
            self.has_built = True
            return None
        if isinstance(value, Tensor):
            operands.append(self.number(value))
            return TensorRef(operands[-1])
        if isinstance(value, tuple | list):
            kind = list if isinstance(value, list) else tuple
            return _Packed(kind, tuple(self._pack(each, operands) for each in value))
        if isinstance(value, slice):
            parts = value.start, value.stop, value.step
            return _Packed(slice, tuple(self._pack(each, operands) for each in parts))
        if value is None or value is ... or isinstance(value, _CONSTANTS):
            return value
        self.is_replayable = False
        return None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        is_operator = _torch.is_operator(function)
        site = (self.sites.branch, name, 0) if is_operator else self.sites.enter(name)
        result = function(*args, **kwargs)
        self.sites.leave(name, result)
        results = _results(name, args, result)
        if results or name in READS:
            operands: list[int] = []
            packed = tuple(self._pack(each, operands) for each in args)
            named = tuple((key, self._pack(each, operands)) for key, each in kwargs.items())
            is_hidden = is_operator or len(_torch.func_transforms()) > self._depth
            is_hidden |= _torch.has_saved_tensor_hooks() and not self._had_hooks
            is_custom = _torch.in_custom_forward() and not self._was_custom
            numbers = tuple(self.number(each, False) for each in results)
            is_trained = any(_is_trained(self.tensors[n], is_operator) for n in operands)
            traits = is_hidden, is_custom, is_trained, is_at_stops.get()
            call = TorchCall(function, site, packed, named, tuple(operands), numbers, *traits)
            self.calls.append(call)
        return result


class _EffectWatcher(_torch.DispatchMode):
    """Notes effects. By calling operators from Python, it shows the tracer TorchScript's too."""

    def __init__(self) -> None:
        super().__init__()
        self.is_random, self.written = False, list[Tensor]()

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if "attention" not in operation.__name__:  # That has the tag even without dropout.
            self.is_random |= torch.Tag.nondeterministic_seeded in operation.tags
        if _torch.is_mutating(operation) and isinstance(args[0], Tensor):
            self.written.append((kwargs or {}).get("out", args[0]))
        return operation(*args, **kwargs or {})


def trace(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[CallTrace, list[Tensor]]:
    """Call `function` once, and return its trace and the tensors that it numbers."""
    tracer, effects = _Tracer(), _EffectWatcher()
    for each in inputs:
        tracer.number(each)
    with force_eager(), effects, tracer:
        result = function(*inputs)
    if tracer.has_built:  # That call is unlike the later ones.
        return trace(function, *inputs)
    last, entries = tracer.number(result), tracer.entries
    older = {
        _address(tracer.tensors[number])
        for number, each in enumerate(entries)
        if each.is_given and each.storage == number >= len(inputs)
    }
    written = [each for each in effects.written if _address(each) in older]
    has_writes = any(each.is_floating_point() and each.numel() > 1 for each in written)
    found = CallTrace(
        len(inputs),
        tuple(entries),
        tuple(tracer.calls),
        last,
        tracer.sites.branch,
        tracer.is_replayable,
        has_effects=effects.is_random or has_writes,
        fills_with_graph=any(each.grad_fn is not None for each in written),
        is_random=effects.is_random,
        writes_older=bool(written),
    )
    return found, tracer.tensors
