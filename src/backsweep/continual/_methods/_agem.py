"""A-GEM: an episodic memory, and the projection of `.grad` against its gradient."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backsweep._dynamo import dynamo_disabled
from backsweep._process_group import ProcessGroup
from backsweep.continual import _arguments as arguments
from backsweep.continual._arguments import Forward, LossFunction
from backsweep.continual._evaluation._batch_axis import BatchAxis, check_inputs
from backsweep.continual._evaluation._batches import copied
from backsweep.continual._evaluation._class_axis import ClassAxis
from backsweep.continual._evaluation._forward import isolated_eval, predict, unwrapped
from backsweep.continual._evaluation._likelihoods import read_likelihood
from backsweep.continual._methods import _checkpoint as checkpoint
from backsweep.continual._reservoir import Reservoir
from backsweep.nn._inputs._nested import map_tensors
from backsweep.per_sample.jacobian._blocks import widened
from backsweep.per_sample.jacobian._real_view import as_real, from_real


class AGEM:
    """Averaged gradient episodic memory: take no step that raises the loss of remembered samples.

    With their gradient `r`, `project` turns a gradient `g` into `g - min(g @ r, 0) / (r @ r) * r`.
    Choose it if samples may be stored. It needs no tuning, and costs a second backward pass.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> agem = bs.continual.AGEM(model, likelihood=lambda output, target: output[:, 0])
        >>> agem.consolidate([torch.tensor([[1.0, 0]])])  # after each task; here r is [1, 0]
        >>> model(torch.tensor([-1.0, 1])).backward()
        >>> agem.project(), model.weight.grad  # before each step of the optimiser
        (True, tensor([[0., 1.]]))

    Args:
        model: the module to be trained.
        capacity: the most samples to remember. Every sample so far is equally likely to be one.
        batch_size: how many of them each projection uses.
        likelihood: as for `fisher`; it gives the loss of remembered samples.
        forward: as for `fisher`. Its batches are on the CPU, and never mix tasks.
        batch_dim: the axis of the samples in the output.
        class_dim: as for `fisher`. What a task's loader shows is kept for its samples.
        batch_dims: the axis of the samples in each item of a batch, such as `(1, 0)` for
            time-first inputs and their labels. It is 0 for any that are left out. If all are,
            inputs that prove to be time-first are refused.
        distributed: sum `r` over the ranks, which must all call `project`. Each has its own memory.
        group: those ranks; by default all.

    References:
        Chaudhry et al., "Efficient Lifelong Learning with A-GEM", ICLR, 2019.
    """

    def __init__(
        self,
        model: nn.Module,
        capacity: int = 1000,
        batch_size: int = 256,
        *,
        likelihood: str | LossFunction = "categorical",
        forward: Forward | None = None,
        batch_dim: int = 0,
        class_dim: int | None = None,
        batch_dims: Sequence[int] = (),
        distributed: bool = True,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        unwrapped(model)
        self._options = _checked_options(likelihood, forward, batch_dim, class_dim)
        arguments.check_count("capacity", capacity)
        arguments.check_count("batch_size", batch_size)
        for dim in batch_dims:
            arguments.check_count("A batch axis", dim, 0)
        self.model, self.batch_size = model, int(batch_size)
        self._class_dims: list[int] = []  # of each task
        self._distributed, self._group = distributed, group
        self._memory = Reservoir(int(capacity), tuple(map(int, batch_dims)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" not in state:  # a pickle from the time of format 1
            state, names = dict(state), ("_likelihood", "_forward", "_batch_dim")
            state["_options"] = _checked_options(*map(state.pop, names))
            state["_class_dims"] = [-1] * state["_memory"].tasks
        vars(self).update(state)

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
        arguments.check_loader(loader)
        model, options = unwrapped(self.model), self._options
        likelihood = read_likelihood(options["likelihood"])
        class_dim = options["class_dim"] if likelihood.has_classes else -1
        classes = ClassAxis(class_dim, options["batch_dim"])
        check = None if self._memory.batch_dims else check_inputs
        samples = BatchAxis(model, options["forward"], likelihood, check)

        def checked(batch: Any) -> Any:
            """A batch that has no loss would make every later projection fail."""
            with isolated_eval(model):
                if self._memory.size_of(batch):
                    self._losses(samples.predict(copied(batch)), classes)
            return batch

        with torch.inference_mode(False):
            self._memory.add(classes.map(checked, loader))
        self._class_dims = [*self._class_dims, -1 if classes.dim is None else classes.dim]

    @dynamo_disabled
    def project(self) -> bool:
        """Remove from `.grad` what opposes the memory's gradient, and return whether any did.

        The memory's gradient is taken in eval mode, and leaves no trace on the model.
        """
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        ranks = ProcessGroup(self._distributed, self._group)
        with ranks:  # An error on one is raised on all.
            if all(parameter.grad is None for parameter in parameters):
                raise RuntimeError("No parameter has a .grad. Call project() after backward().")
            reference = self._reference(parameters)
        pairs = []
        for index in sorted(set().union(*ranks.gather(list(reference)))):
            gradient = reference.get(index, widened(torch.zeros_like(parameters[index])))
            pairs.append((parameters[index], ranks.all_reduce(gradient.contiguous())))
        return _project(pairs)

    def state_dict(self) -> dict[str, object]:
        """Return the memory and its random state, with the constructor's numbers and options."""
        memory = self._memory
        return checkpoint.header("AGEM", self.model) | {
            "capacity": memory.capacity,
            "batch_size": int(self.batch_size),
            "batch_dims": list(memory.batch_dims),
            "options": checkpoint.saved_options(self._options),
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
        saved = checkpoint.read(state, "AGEM", self.model, self.state_dict())
        options = checkpoint.restored_options(saved["options"], self._options)
        checkpoint.check_none_missing(options)
        options, class_dims = _checked_options(**options), list(saved["class_dims"])
        generator = torch.Generator().set_state(saved["generator"].cpu())
        memory, rows = self._memory, map_tensors(Tensor.cpu, list(saved["rows"]))
        memory.capacity, memory.batch_dims = saved["capacity"], tuple(saved["batch_dims"])
        memory.rows, memory.seen, memory.generator = rows, saved["seen"], generator
        memory.tasks, self.batch_size = saved["tasks"], saved["batch_size"]
        self._options, self._class_dims = options, class_dims

    def _losses(self, result: tuple[Any, Any, Any], classes: ClassAxis) -> tuple[Tensor, Tensor]:
        options = self._options
        likelihood, axis = read_likelihood(options["likelihood"]), options["class_dim"]
        if likelihood.has_classes:
            axis = classes.find(*result, matters=result[1] is not None)
        output, gradient = likelihood.empirical_gradient(*result, options["batch_dim"], axis)
        if (output.isnan() | ~gradient.isfinite()).any():
            raise ValueError(
                "The loss of a sample for the memory is not finite. Look for NaN or infinity in "
                "the data and the parameters."
            )
        return output, gradient

    def _reference(self, parameters: Sequence[Tensor]) -> dict[int, Tensor]:
        """Return the gradient of the summed loss of some remembered samples, by index."""
        totals: dict[int, Tensor] = {}
        model = unwrapped(self.model)
        with isolated_eval(model):
            for task, batch in self._memory.sample(self.batch_size):
                result = predict(model, batch, self._options["forward"])
                classes = ClassAxis(self._class_dims[task], self._options["batch_dim"])
                output, cotangent = self._losses(result, classes)
                if not output.requires_grad:  # All that it uses has been frozen.
                    continue
                found = torch.autograd.grad(output, parameters, cotangent, allow_unused=True)
                for index, gradient in enumerate(found):
                    if gradient is not None:
                        totals[index] = widened(gradient.to_dense()) + totals.get(index, 0)
        return totals


def _checked_options(
    likelihood: str | LossFunction,
    forward: Forward | None,
    batch_dim: int,
    class_dim: int | None = None,
) -> dict[str, Any]:
    read_likelihood(likelihood)
    arguments.check_count("batch_dim", batch_dim, 0)
    arguments.check_class_dim(class_dim)
    return {
        "likelihood": likelihood,
        "forward": forward,
        "batch_dim": int(batch_dim),
        "class_dim": None if class_dim is None else int(class_dim),
    }


@torch.no_grad()
def _project(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Project each parameter's `.grad`, given its reference gradient."""
    if not pairs:
        return False
    device, pairs = pairs[0][1].device, [(p, as_real(r)) for p, r in pairs]
    largest = torch.stack([r.abs().max().to(device) for _, r in pairs if r.numel()]).max()
    scale = largest.masked_fill(largest == 0, 1)
    pairs = [(p, r / scale.to(r.device)) for p, r in pairs]  # Its square must not underflow.
    squares = [r.square().sum() for _, r in pairs]
    products = [
        (widened(as_real(p.grad.to_dense())) * r).sum() for p, r in pairs if p.grad is not None
    ]
    totals = (sum((part.to(device) for part in parts), 0 * scale) for parts in (squares, products))
    square, product = torch.stack(list(totals)).tolist()  # One wait for the device serves both.
    if not math.isfinite(square):
        raise ValueError("The memory's gradient is not finite. Skip this step.")
    if not -math.inf < product < 0:  # An overflow stays as it is, for a GradScaler to see.
        return False
    for parameter, reference in pairs:
        change = from_real(reference * (-product / square), parameter.shape, parameter.dtype)
        change = change.to(parameter.grad_dtype or parameter.dtype)
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter, dtype=change.dtype).copy_(change)
        else:
            parameter.grad += change.to_sparse(1) if parameter.grad.is_sparse else change
    return True
