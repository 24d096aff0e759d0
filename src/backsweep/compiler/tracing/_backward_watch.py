"""Checks, when a scan is differentiated, that its custom Functions still do what was traced.

A kernel holds each backward pass as it was in the forward pass, whereas a loop calls it later. So
it is run at both times, on one step's tensors, and its calls of torch must be the same. That sees
whatever it reads, by any route, and nothing else.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backsweep import _torch
from backsweep._tape_context import without_observers
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._operators import tensors_in
from backsweep.compiler.tracing._custom_calls import Applied, run_backward, zero_cotangents
from backsweep.compiler.tracing._guards import QUERIES
from backsweep.compiler.tracing.effects._snapshot import is_same

_PROBES = 8


class BackwardWatch:
    """What the backward passes of a step's Functions do at this moment."""

    def __init__(self, applied: Sequence[Applied], device: torch.device) -> None:
        with _torch.outside_func_transforms(), without_observers():
            # A node lives only as long as a tensor leads to it.
            self._owners = [x.clone() for _, call in applied for x in call.outputs.values()]
        try:
            self._logs = [(node, _Log(node, device)) for node, _ in applied]
        except Exception as error:  # It may have changed a saved tensor in place.
            raise Unsupported(f"a backward pass raised {error!r} when run again") from error

    def check(self, is_second_order: bool) -> None:
        """Raise unless a kernel's gradient is now the loop's."""
        for node, before in self._logs:
            name = _torch.function_of(node).__name__  # type: ignore[union-attr]
            if not _repeats(node, before):
                raise RuntimeError(
                    f"Something that {name}.backward reads has changed since the forward pass, in "
                    "which compile=True traced it. Change it before the forward pass or after the "
                    "backward pass, store its value on ctx in forward, or pass compile=False."
                )
            if is_second_order and not _keeps_zero(node, before.device):
                raise RuntimeError(
                    f"{name}.backward is not zero for a gradient of zero, so a compiled cell has "
                    "no second derivative through it. Add that term to the loss instead, or pass "
                    "compile=False."
                )


def _repeats(node: Any, before: "_Log") -> bool:
    try:
        now = _Log(node, before.device)
    except Unsupported:  # It has a side effect now.
        return False
    return now.functions == before.functions and is_same(before.arguments, now.arguments)


def _keeps_zero(node: Any, device: torch.device) -> bool:
    """A kernel's second pass gives zeros to the steps that autograd's would not visit."""
    generator = torch.Generator(device).manual_seed(0)

    def generic(values: Tensor) -> Tensor:
        if values.device != device:
            return values
        if values.is_floating_point():
            return torch.empty_like(values).cauchy_(generator=generator)
        return values if values.dtype != torch.bool else values.clone().random_(generator=generator)

    logs = (_Log(node, device, generic) for _ in range(_PROBES))
    return not any(x.nan_to_num().any() for log in logs for x in tensors_in(log.gradients))


class _Log(TorchFunctionMode):
    """One backward pass, for cotangents of zero.

    Args:
        replace: gives what to compute with, for a tensor from outside the pass.

    Attributes:
        arguments: of all calls and of the return. Tensors from outside are there by value.
    """

    def __init__(
        self, node: Any, device: torch.device, replace: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        self.device = device
        self.functions, self.arguments, self._replace = list[Any](), list[Any](), replace
        self._numbers: dict[int, int] = {}  # of the tensors that the pass has made
        self._made: list[Tensor] = []  # kept alive, so that no id is used twice
        with _torch.outside_vmaps(), without_observers(), torch.no_grad():
            self._number(cotangents := zero_cotangents(node, device))
            with self:
                gradients = run_backward(node, cotangents)
            self.gradients = self._note(gradients)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in QUERIES:
            return function(self._with_data(args[0]), *args[1:], **kwargs or {})
        self.functions.append((function, *(kwargs or ())))
        named = {name: self._note(value) for name, value in (kwargs or {}).items()}
        self._number(result := function(*self._note(args), **named))
        return result

    def _with_data(self, tensor: Tensor) -> Tensor:
        """After a check of guards, a node holds placeholders."""
        return torch.zeros_like(tensor, device=self.device) if tensor.is_meta else tensor

    def _number(self, result: Any) -> None:
        for tensor in tensors_in([result]):
            self._numbers[id(tensor)] = len(self._made)
            self._made.append(tensor)

    def _note(self, value: Any) -> Any:
        """Return what to pass on in the place of `value`."""
        if type(value) in (tuple, list):
            return type(value)(map(self._note, value))
        if not isinstance(value, Tensor):
            self.arguments.append(value.hex() if type(value) is float else value)
        elif id(value) in self._numbers:
            self.arguments.append([self._numbers[id(value)]])
        else:
            self.arguments.append(kept := self._replace(self._with_data(value)).detach().clone())
            return kept.clone()  # The pass may write to it.
        return value
