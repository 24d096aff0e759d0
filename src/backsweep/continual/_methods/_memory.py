"""An episodic memory: samples of the earlier tasks, to run again at each step."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from backsweep._process_group import ProcessGroup
from backsweep.continual import _arguments as arguments
from backsweep.continual._evaluation._batch_axis import BatchAxis, check_inputs
from backsweep.continual._evaluation._batches import Leaf, copied, values_of
from backsweep.continual._evaluation._class_axis import ClassAxis
from backsweep.continual._evaluation._forward import isolated_eval, predict, unwrapped
from backsweep.continual._methods import _checkpoint as checkpoint
from backsweep.continual._methods._runner import ModelRunner
from backsweep.continual._reservoir import Reservoir
from backsweep.nn._inputs._nested import map_tensors


class EpisodicMemory(ModelRunner):
    """The base of `Replay`, `GEM` and `AGEM`."""

    _NUMBERS: ClassVar[tuple[str, ...]] = ()  # further attributes for the checkpoint
    _IS_BALANCED = False  # whether tasks have equal shares, or samples equal chances

    def __init__(
        self,
        model: nn.Module,
        capacity: int,
        batch_size: int,
        options: dict[str, Any],
        batch_dims: Sequence[int],
        distributed: bool,
        group: "torch.distributed.ProcessGroup | None",
    ) -> None:
        super().__init__(model, options)
        arguments.check_count("capacity", capacity)
        arguments.check_count("batch_size", batch_size)
        for dim in batch_dims:
            arguments.check_count("A batch axis", dim, 0)
        self.batch_size = int(batch_size)
        self._class_dims: list[int] = []  # of each task
        self._distributed, self._group = distributed, group
        self._memory = Reservoir(int(capacity), tuple(map(int, batch_dims)))

    def __len__(self) -> int:
        """Return the number of samples in memory."""
        return len(self._memory.rows)

    def __bool__(self) -> bool:
        return True

    def consolidate(self, loader: Iterable[object]) -> None:
        """End a task: offer its samples to the memory. If it raises, nothing has changed.

        Args:
            loader: yields `(inputs, target, ...)`, or tensors in tuples and dicts for `forward`.
        """
        ranks, shard = ProcessGroup(self._distributed, self._group), self._memory.empty_copy()
        with ranks:  # An error on one is raised on all.
            class_dim = self._fill(shard, loader)
        shards = [found for found in ranks.gather((shard, class_dim)) if found[0].seen]
        arguments.check_not_empty(len(shards))
        self._memory.merge([shard for shard, _ in shards], self._IS_BALANCED)
        self._class_dims = [*self._class_dims, shards[0][1]]

    def state_dict(self) -> dict[str, object]:
        """Return the memory and its random state, with the constructor's numbers and options."""
        memory = self._memory
        return self._header() | {
            **{name: float(getattr(self, name)) for name in self._NUMBERS},
            "capacity": memory.capacity,
            "batch_size": int(self.batch_size),
            "batch_dims": list(memory.batch_dims),
            "class_dims": list(self._class_dims),
            "seen": memory.seen,
            "tasks": memory.tasks,
            "rows": list(memory.rows),
            "generator": memory.generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Restore a checkpoint. Its options replace the constructor's, except for functions.

        Args:
            state: what `state_dict` returned. If it does not fit, this raises and changes nothing.
        """
        saved = checkpoint.read(state, self._METHOD, self._checked_model(), self.state_dict())
        options, class_dims = self._restored_options(saved), list(saved["class_dims"])
        numbers = {name: arguments.check_number(name, saved[name]) for name in self._NUMBERS}
        generator = torch.Generator().set_state(saved["generator"].cpu())
        memory, rows = self._memory, map_tensors(Tensor.cpu, list(saved["rows"]))
        memory.capacity, memory.batch_dims = saved["capacity"], tuple(saved["batch_dims"])
        memory.rows, memory.seen, memory.generator = rows, saved["seen"], generator
        memory.tasks, self.batch_size = saved["tasks"], saved["batch_size"]
        vars(self).update(numbers, _options=options, _class_dims=class_dims)

    def _fill(self, memory: Reservoir, loader: Iterable[object]) -> int:
        """Offer a task's samples to `memory`, and return the class axis of their outputs."""
        arguments.check_loader(loader)
        model, likelihood = self._checked_model(), self._likelihood
        class_dim = self._options["class_dim"] if likelihood.has_classes else -1
        classes = ClassAxis(class_dim, self._batch_dim)
        check = None if memory.batch_dims else check_inputs
        samples = BatchAxis(model, self._forward, likelihood, check)
        splits = False

        def checked(batch: Any) -> Any:
            """A batch that has no loss would make every later step fail."""
            nonlocal splits
            with isolated_eval(model):
                if size := memory.size_of(batch):
                    result = samples.predict(copied(batch))
                    axis = classes.find(*result, matters=result[1] is not None)
                    self._loss_gradient(result, axis)
                    if size > 1 and not splits:
                        self._check_splits(batch, result, axis)
                        splits = True
            return batch

        with torch.inference_mode(False):
            memory.add(classes.map(checked, loader))
        return -1 if classes.dim is None else classes.dim

    def _check_splits(self, batch: Any, result: tuple[Any, Any, Any], class_dim: int) -> None:
        """Raise if the loss changes with the order of what are taken for the samples."""
        model, likelihood = unwrapped(self.model), self._likelihood
        dtype = values_of(result[0]).dtype if isinstance(result[0], Leaf) else torch.float32
        tolerance = max(torch.finfo(dtype).eps ** 0.5, 1e-4) if dtype.is_floating_point else 1e-4

        def losses(result: tuple[Any, Any, Any]) -> Tensor:
            output, target, mask = likelihood.read(*result, *self._axes(class_dim))
            return likelihood.loss(output.detach(), target)[mask]  # type: ignore[arg-type]

        first = losses(result)

        def differs(batch: Any) -> bool:
            change = losses(predict(model, batch, self._forward)).sum() - first.sum()
            return bool(change.abs() > tolerance * (first.abs().sum() + 1e-2 * len(first)))

        try:
            has_changed = differs(self._memory.rolled(batch))
        except Exception as error:
            error.add_note(
                "The batch was run again as remembered samples will be: in another order, on the "
                "CPU, and in plain tuples and dicts. Have forward= take it in that form."
            )
            raise
        if has_changed and not differs(copied(batch)):  # The model may be random.
            raise ValueError(
                "A batch's loss changes when its samples are put in another order, so they cannot "
                "be remembered one by one. Each item of a batch must have its samples on axis 0, "
                "or as batch_dims= says. Pad a list of sequences into one tensor, and leave what "
                "samples share, such as a grid of times, to forward=."
            )

    def _axes(self, class_dim: int) -> tuple[int, int | None]:
        """Return the `batch_dim` and `class_dim` by which to read a task's outputs."""
        has_classes = self._likelihood.has_classes
        return self._batch_dim, class_dim if has_classes else self._options["class_dim"]

    def _loss_gradient(self, result: tuple[Any, Any, Any], class_dim: int) -> tuple[Tensor, Tensor]:
        """Return a tensor in the graph, and the gradient of the summed loss there."""
        output, gradient = self._likelihood.empirical_gradient(*result, *self._axes(class_dim))
        if (output.isnan() | ~gradient.isfinite()).any():
            raise ValueError(
                "The loss of a sample for the memory is not finite. Look for NaN or infinity in "
                "the data and the parameters."
            )
        return output, gradient

    @contextlib.contextmanager
    def _recalling(self) -> Iterator[None]:
        """Around a step's use of the memory. If that fails, the next step draws the same rows."""
        before = self._memory.generator.get_state()
        try:
            yield
        except Exception as error:
            self._memory.generator.set_state(before)
            error.add_note(
                f"{self._METHOD} was running remembered samples, which fitted the model when they "
                "were consolidated. If a head has shrunk or changed since, put it back, or have "
                "forward= return the outputs that they had. The memory is unchanged."
            )
            raise
