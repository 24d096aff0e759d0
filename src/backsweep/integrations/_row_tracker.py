"""A proof that a step in Python keeps its rows apart, by labelling each element with its row.

The compiler's proof serves only what it has kernels for. This one follows the step as it runs,
below autograd, so it sees what no gradient crosses. Labels belong to memory: views need no rules.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from backsweep import _torch
from backsweep._devices import fork_rng
from backsweep.compiler.ir._operators import tensors_in, traits_of
from backsweep.integrations import _row_labels
from backsweep.integrations._row_labels import UNSEEN, Mixing, Operand, has_data, join, merge
from backsweep.per_sample._graph import _check_custom
from backsweep.per_sample.coupling._constants import _memory_of

_USE_WHERE = "Write it with torch.where."


class RowTracker(_torch.DispatchMode):
    """Notes the first operation that combines two rows of `inputs`, which share no memory."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.batch, self.hooks = len(inputs[0]), list[tuple[Tensor, Callable[..., Any]]]()
        self._memories: dict[int, tuple[object, int, Tensor]] = {}  # with the bytes for each label
        self._custom: dict[Any, dict[int, Tensor]] = {}  # the labels of each Function's outputs
        self._first_node, self._device = _torch.serial_number(), inputs[0].device
        self._sums: int | None = None  # over the batch, so far, in the backward passes
        self._refusal: tuple[str, str] | None = None  # raised later, where no cell can catch it
        with _torch.without_function_modes():
            for each in inputs:
                self._write(each, self._rows(each))

    def is_data(self, memory: object) -> bool:
        entry = self._memories.get(id(memory))
        with _torch.without_function_modes():
            return entry is not None and has_data(entry[2])

    def check(self, results: Sequence[Tensor]) -> None:
        """Raise unless row i of `results` depends on row i of the inputs alone."""
        with _torch.without_function_modes():
            self._note_custom(results)
            for each, labels in zip(results, self._proven(results), strict=True):
                if ((labels != 0) & (labels != self._rows(each))).any():
                    refuse("mixes its rows, by moving one to another's place", "Keep their order.")

    def check_backward(self, watcher: contextlib.AbstractContextManager[object]) -> None:
        """Run the user's backward passes and hooks on zeros, since they can mix rows too."""
        calls: list[Callable[[], object]] = []
        with _torch.without_function_modes():
            for tensor, hook in self.hooks:
                calls.append(functools.partial(hook, self._zeros(tensor, self._read(tensor))))
            for node, labels in self._custom.items():
                _check_custom(node)
                outputs = enumerate(_torch.outputs_of(node))
                cotangents = [self._zeros(each, labels.get(place)) for place, each in outputs]
                calls.append(functools.partial(node.apply, *cotangents))
        self._sums = 0
        for call in calls:
            with fork_rng([self._device]), torch.no_grad(), watcher, self:
                gradients = call()
            with _torch.without_function_modes():
                self._proven(tensors_in([gradients]))

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _torch.without_function_modes():
            return self._dispatch(operation, args, kwargs or {})

    def _dispatch(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits, tensors = traits_of(operation), tensors_in([*args, *kwargs.values()])
        self._note_custom(tensors)
        name = traits.name
        if self._refusal or traits.is_view or name in ("_unsafe_view", "is_same_size"):
            return operation(*args, **kwargs)
        if "empty" in name.split("_") and "::" not in name:
            self._write(result := operation(*args, **kwargs), torch.tensor(UNSEEN))
            return result
        is_sized = "::" not in name and traits.reads_shape_only and len(tensors) == 1
        if is_sized or not any(id(_memory_of(each)) in self._memories for each in tensors):
            return operation(*args, **kwargs)
        given = dict(zip(_torch.argument_names(operation), args, strict=False)) | kwargs
        given = {key: self._operand(value) for key, value in given.items() if key != "out"}
        if name == "bernoulli" and traits.writes:
            given.setdefault("p", 0.5)
        self._refusal = f"catches an error from {name}, which any row may cause", _USE_WHERE
        result = operation(*args, **kwargs)
        self._refusal = None
        # A mask decides the size of what it selects.
        masks = filter(_row_labels.is_mask, given["indices"] if name == "index" else ())
        is_read = isinstance(result, int | float | complex) or traits.has_data_dependent_shape
        if any(map(has_data, map(self._read, tensors) if is_read else (m.labels for m in masks))):
            self._refusal = (
                f"reads the batch's values into Python or a shape, in {name}",
                _USE_WHERE,
            )
            return result
        rule = _row_labels.rule_for(operation)
        results = tensors_in([result])
        if traits.writes and rule is _row_labels.without_rule:
            results += tensors
        try:
            labels = [(x, rule(name, given, x.shape).clone()) for x in results if x.numel()]
        except Mixing:
            labels = [(results[0], self._sum_over_rows(operation, given))]
        for each in labels:
            self._write(*each)
        return result

    def _sum_over_rows(self, operation: Any, given: dict[str, Any]) -> Tensor:
        """A weight's gradient is a sum over rows. It counts as a new row, which meets no other."""
        name = traits_of(operation).name
        if self._sums is not None and name in ("sum", "mm"):
            terms = given["self"].labels
            with contextlib.suppress(Mixing):
                if name == "mm":
                    terms = join([merge(terms, [0])[0], merge(given["mat2"].labels, [1])[:, 0]])
                if terms.max() <= self.batch:
                    self._sums += 1
                    return torch.tensor(self.batch + self._sums)
        where = name if self._sums is None else f"{name}, in a backward pass or a hook"
        self._refusal = f"mixes its rows, in {where}", "Work along features, as layer norm does."
        if _row_labels.rule_for(operation) is _row_labels.without_rule:
            self._refusal = (
                f"gives several rows to {where}, which is not known to keep them apart",
                "Call that on one row at a time, or write it in simpler operations.",
            )
        return torch.tensor(UNSEEN)

    def _note_custom(self, tensors: Sequence[Tensor]) -> None:
        for each in tensors if self._sums is None else ():
            function = _torch.function_of(node := each.grad_fn)
            is_users = function and not function.__module__.startswith("backsweep.")
            if is_users and _torch.serial_number(node) >= self._first_node:
                labels = self._custom.setdefault(node, {})
                labels.setdefault(each.output_nr, self._read(each).clone())

    def _rows(self, tensor: Tensor) -> Tensor:
        return torch.arange(1, self.batch + 1).view(-1, *[1] * (tensor.ndim - 1))

    def _zeros(self, like: Any, labels: Tensor | None) -> Tensor | None:
        try:
            zeros = torch.zeros(list(like.shape), dtype=like.dtype, device=like.device)
        except RuntimeError:  # That output was no tensor.
            return None
        if labels is not None:
            self._write(zeros, labels)
        return zeros

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self._operand, value)]
        return Operand(self._read(value), value) if isinstance(value, Tensor) else value

    def _proven(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the labels of `tensors`, or raise if anything so far leaves them in doubt."""
        if self._refusal:
            refuse(*self._refusal)
        labels = [*map(self._read, tensors)]
        if any((each == UNSEEN).any() for each in labels):
            refuse(
                "uses a tensor whose rows cannot be followed, such as a loss over the batch, or "
                "one from torch.empty that an extension fills",
                "Compute it for each row, with torch's operations.",
            )
        return labels

    def _read(self, tensor: Tensor) -> Tensor:
        if id(_memory_of(tensor)) not in self._memories or not tensor.numel():
            return torch.zeros((), dtype=torch.float32).expand(tensor.shape)
        parts = self._parts(tensor)
        return parts[..., 0] if parts.shape[-1] == 1 else parts.amax(-1)

    def _write(self, tensor: Tensor, labels: Tensor) -> None:
        if tensor.numel() and (id(_memory_of(tensor)) in self._memories or has_data(labels)):
            self._parts(tensor).copy_(labels.unsqueeze(-1))

    def _parts(self, tensor: Tensor) -> Tensor:
        """Return a view of the labels, [*shape, n]. A complex number may have two."""
        memory, size = _memory_of(tensor), tensor.element_size()
        if not isinstance(memory, torch.UntypedStorage) or type(tensor) is not Tensor:
            refuse("holds data in a sparse tensor or a subclass", "Use plain tensors.")
        empty = torch.zeros(0, dtype=torch.float32)
        _, unit, labels = self._memories.get(id(memory), (memory, size, empty))
        if size < unit:
            unit, labels = size, labels.repeat_interleave(unit // size)
        if (missing := memory.nbytes() // unit - len(labels)) > 0:
            labels = torch.nn.functional.pad(labels, (0, missing))
        self._memories[id(memory)], count = (memory, unit, labels), size // unit
        strides = [*(count * step for step in tensor.stride()), 1]
        return labels.as_strided((*tensor.shape, count), strides, count * tensor.storage_offset())


def refuse(finding: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"The cell {finding}. One sample could then reach another's gradient, which voids "
        f"Opacus's guarantee. {remedy}"
    )
