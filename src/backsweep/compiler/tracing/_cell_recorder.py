"""Recording a cell, which may do more than a vector field: draw random numbers, apply a custom
`autograd.Function`, and compute in complex numbers or under autocast.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import default_generator
from backsweep.compiler.ir._operators import tensors_in, traits_of
from backsweep.compiler.tracing._custom_calls import (
    CustomCall,
    is_at,
    is_once_differentiable,
    may_see_none,
    zero_cotangents,
)
from backsweep.compiler.tracing._recorder import Recorder, address_of
from backsweep.compiler.tracing._recording import DROPOUT, Draw, Marker, RecordedOp, Recording
from backsweep.compiler.tracing._rewrites import CELL_REWRITES

_FILLS = {"bernoulli", "normal", "uniform", "exponential", "random", "log_normal", "cauchy"}
_FILLS |= {"geometric"}
_FACTORIES = {"rand": "uniform", "randn": "normal", "randint": "random"}
_MOST_CALLS = 64


class CellRecorder(Recorder):
    rewrites, refuses_hooks = CELL_REWRITES, True

    def __init__(self) -> None:
        super().__init__()
        self._draws: list[Draw] = []
        self._is_autocast, self._in_backward = _torch.is_autocasting(), False
        self._seen: dict[int, Tensor] = {}
        self._in_forward: list[Tensor] = []  # what the latest custom forward pass has computed

    def record(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> Recording:
        self._seen |= {id(each): each for each in inputs}
        return super().record(function, inputs)._replace(draws=tuple(self._draws), is_cell=True)

    def _dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = traits_of(operation)
        self._note_custom_call()
        in_forward = self._differentiates and _torch.in_custom_forward()
        if traits.name == "native_dropout":
            result: Any = self._dropout(*args)
        elif traits.is_random:
            result = self._draw(operation, args, kwargs)
        elif in_forward and traits.is_view and self._is_from_outside(args[0]):
            # The Function may return this view, whose gradient is then not that of its base.
            result = _torch.tree_map(self._read_only_copy, operation(*args, **kwargs))
        else:
            result = super()._dispatch(operation, args, kwargs)
        if in_forward and traits.writes and self._is_from_outside(args[0]):
            self.refuse(f"an autograd.Function changes its input in place, by {traits.name}_")
        results = tensors_in([result])
        self._seen |= {id(each): each for each in (*tensors_in(args), *results)}
        self._in_forward += results if in_forward else ()
        return result

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        is_narrow = dtype in (torch.bfloat16, torch.float16)
        return torch.float32 if is_narrow and self._is_autocast else dtype

    def _argument(self, name: str, args: Sequence[Any], position: int) -> Any:
        if name in ("_softmax", "_log_softmax") and position == 2:
            return False  # CUDA's `half_to_float`. The operand is held in float32 already.
        return super()._argument(name, args, position)

    def _dropout(self, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        """CUDA's fused form, as a product with what it makes of ones."""
        if train is False:
            self.stop("it calls native_dropout with train=False")
        with _undrawn(default_generator(x.device)):
            factor, mask = torch.native_dropout(x.new_ones(x.shape), p, True)
        self._note_draw(Draw(DROPOUT, (p,), None, tuple(x.shape), x.dtype), factor, "dropout")
        return super()._dispatch(torch.ops.aten.mul.Tensor, (x, factor), {}), mask

    def _draw(self, operation: Any, args: Any, kwargs: Any) -> Tensor:
        traits, generator = traits_of(operation), kwargs.get("generator")
        factory = _FACTORIES.get(traits.name.removesuffix("_like"))
        numbers = tuple(each for each in args if isinstance(each, int | float | None))
        is_fill = traits.name in _FILLS and (traits.writes or not tensors_in(args))
        if not (factory or is_fill) or tensors_in(args[1:]) or "out" in kwargs:
            self.stop(f"it draws random numbers that depend on a tensor's values, in {traits.name}")
        if traits.writes and self.outlives(args[0]):
            self.stop(f"it writes to a tensor that outlives the call, by {traits.name}_")
        own = [generator] if generator else []
        with _undrawn(torch.default_generator, default_generator(self._inputs[0].device), *own):
            result: Tensor = operation(*args, **kwargs)
        if traits.writes:
            self._prepare_write(traits.name, result, is_dependent=False, has_out=False)
        method = f"{factory or traits.name}_"
        draw = Draw(method, numbers, generator, tuple(result.shape), result.dtype)
        self._note_draw(draw, result, traits.name)
        return result

    def _note_draw(self, draw: Draw, result: Tensor, name: str) -> None:
        if self._in_backward:
            self.stop(f"a backward pass draws random numbers, in {name}")
        if result.device != (device := self._inputs[0].device):
            self.stop(f"it draws random numbers on {result.device}, in {name}, and not on {device}")
        is_whole = result.untyped_storage().nbytes() == result.nbytes
        if not is_whole or result.shape[:1] != self._inputs[0].shape[:1] or result.is_complex():
            self.stop(
                f"it draws random numbers, in {name}, that are not a new real tensor with "
                "the batch as its first axis"
            )
        self.drawn += 1
        self._draws.append(draw)
        self._mark(Marker.DRAW, [len(self._draws) - 1], [result])

    def _mark(self, marker: Marker, arguments: list[Any], results: Sequence[Tensor] = ()) -> None:
        views = tuple(map(self._define, results))
        self._ops.append(RecordedOp(marker, self._describe(arguments), (), views))

    def _is_from_outside(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the inputs, and is older than this custom forward pass."""
        address = self.depends(tensor) and address_of(tensor)
        return bool(address) and all(address_of(each) != address for each in self._in_forward)

    def _read_only_copy(self, view: Tensor) -> Tensor:
        clone = torch.ops.aten.clone.default
        copy: Tensor = super()._dispatch(clone, (view,), {})
        self._captured.add(address_of(copy))
        return copy

    def _note_custom_call(self) -> None:
        """Record a Function that has just returned, before anything can change its tensors."""
        outputs = [x for x in self._in_forward if _torch.function_of(x.grad_fn) is not None]
        if outputs or not _torch.in_custom_forward():
            self._in_forward = []
        if not any(map(self.depends, outputs)):
            return
        node: Any = outputs[0].grad_fn
        inputs = [self._tensor_at(edge) for edge in node.next_functions if edge[0] is not None]
        if any(each is None for each in inputs) or not all(map(self.depends, outputs)):
            return  # `_check_histories` refuses it.
        by_place = dict(sorted({each.output_nr: each for each in outputs}.items()))
        call = CustomCall(_torch.function_of(node), node.needs_input_grad, inputs, by_place)
        self._explained.add(node)
        if len(by_place) > 1 and may_see_none(call.function):
            self.refuse(f"{call.function.__name__} has several outputs and set_materialize_grads")
        self.applied.append((node, call))
        outputs = list(by_place.values())
        self._mark(Marker.CUSTOM, [call.function.__name__, inputs, outputs], outputs)

    def _tensor_at(self, edge: Any) -> Any:
        if (leaf := _torch.leaf_of(edge[0])) is not None:
            return leaf
        return next((each for each in self._seen.values() if is_at(each, edge)), None)

    def _settle(self, results: Sequence[Tensor]) -> None:
        """The last thing that a function or a backward pass did may have been a custom call."""
        with _torch.without_function_modes():
            self._note_custom_call()
        super()._finish(results)

    def _finish(self, results: Sequence[Tensor]) -> None:
        self._settle(results)
        self._in_backward = True
        for number, (node, call) in enumerate(self.applied):  # One of them may apply another.
            if number >= _MOST_CALLS:
                self.stop(
                    f"it applies over {_MOST_CALLS} autograd.Functions, or one in its own backward"
                )
            if not self._refusal:
                self._record_backward(number, node, call)

    def _record_backward(self, number: int, node: Any, call: CustomCall) -> None:
        cotangents = zero_cotangents(node, device := self._inputs[0].device)
        given = [
            torch.ones(x.shape, dtype=x.dtype, device=device, requires_grad=True)
            for x in call.outputs.values()
        ]
        for place, cotangent in zip(call.outputs, given, strict=True):
            cotangents[place] = cotangent
        self._inputs = [*self._inputs, *given]
        self._seen |= {id(each): each for each in given}
        self._mark(Marker.BACKWARD, [number], given)
        gradients = self.run_backward(node, call, cotangents)
        self._settle(tensors_in(gradients))
        is_differentiable = not is_once_differentiable(call.function)
        self._mark(Marker.GRADIENTS, [number, gradients, is_differentiable])


@contextlib.contextmanager
def _undrawn(*generators: torch.Generator) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for generator in set(generators):
            stack.callback(generator.set_state, generator.get_state())
        yield
