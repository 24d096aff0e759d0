"""The diagonal of the Fisher information, and MAS's importance, from each sample's gradient.

A sample's log-likelihood is the sum over its positions. Their scores are independent under the
model, so the exact Fisher is a sum of squares over every position and class.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from backsweep._dynamo import dynamo_disabled
from backsweep._process_group import ProcessGroup
from backsweep.continual._arguments import Forward, LossFunction, check_class_dim, check_count
from backsweep.continual._evaluation._batch_axis import BatchAxis, check_output
from backsweep.continual._evaluation._class_axis import ClassAxis, candidates
from backsweep.continual._evaluation._forward import unwrapped
from backsweep.continual._evaluation._likelihoods import Likelihood, UserLoss, read_likelihood
from backsweep.continual._evaluation._prediction import IGNORED, read_prediction, without
from backsweep.continual._importance._moments import Cotangents, gradient_moment

AUTO_EXACT = 20  # outputs of a sample
MAX_EXACT = 2**16
_KINDS = "auto", "empirical", "sampled", "exact"


@dynamo_disabled
def fisher(
    model: nn.Module,
    loader: Iterable[object],
    kind: str = "auto",
    likelihood: str | LossFunction = "categorical",
    *,
    forward: Forward | None = None,
    batch_dim: int | None = None,
    class_dim: int | None = None,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
    distributed: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, Tensor]:
    """Return the diagonal Fisher information: the mean over samples of `grad(log p(y | x)) ** 2`.

    The model runs in eval mode, and each batch starts from a reset. Its modes, buffers, `.grad` and
    carried state are left as they were.

    Example:
        >>> model, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 2], [3, 0]])
        >>> bs.continual.fisher(model, [x], likelihood="gaussian")  # here the mean of x**2
        {'weight': tensor([[5., 2.]])}

    Args:
        model: any module.
        loader: yields `(inputs, target, ...)`.
        kind: `"empirical"` takes `y` from the targets, `"sampled"` from the model, and `"exact"`
            is the expectation of that. `"auto"` is exact for a sample with up to 20 outputs, and
            otherwise sampled.
        likelihood: `"categorical"` for logits, with labels or probabilities, where the label
            -100 is padding; `"bernoulli"` for a logit at each element; `"gaussian"` for means, with
            unit variance; or a function from `(output, target)` to each sample's loss, which is
            always empirical.
        forward: a function from `(model, batch)` to `(output, target)`, or to
            `(output, target, mask)` with booleans that are true where the output counts.
        batch_dim: the axis of the samples in the output. By default it is 0, and an output that
            proves to be time-first is refused.
        class_dim: the axis of the classes in the output, which labels and the mask lack. By default
            it is 1 or the last, whichever a batch's target shows; if none does, that is an error.
        max_samples: stop after this many, on each rank.
        generator: draws the sampled targets; by default PyTorch's own on the CPU.
        progress: whether to show a bar; by default, in a terminal or notebook.
        distributed: if `torch.distributed` is initialised, take the mean over the samples of all
            the ranks, which must all make this call.
        group: those ranks; by default all.

    Returns:
        For each parameter's name, a tensor of its shape. Frozen and unused parameters get zeros.
        A complex parameter's is complex, and each of its parts is the Fisher of that part.

    Raises:
        ValueError: if the outputs or targets do not fit the likelihood, or are not finite.

    References:
        Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", PNAS, 2017.
    """
    check_options(batch_dim, class_dim, max_samples, kind, likelihood)
    family, dim = read_likelihood(likelihood), batch_dim or 0
    check = functools.partial(check_output, loader) if batch_dim is None else None
    samples = BatchAxis(unwrapped(model), forward, family, check)
    classes = ClassAxis(class_dim if family.has_classes else -1, dim)

    def measure(batch: Any, wanted: int | None) -> Cotangents:
        result = samples.predict(batch)
        axis = classes.find(*result) if family.has_classes else class_dim
        if kind == "empirical" or isinstance(family, UserLoss):
            output, gradient = family.empirical_gradient(*result, dim, axis)
            return Cotangents.single(*(t[:wanted] if wanted else t for t in (output, gradient)))
        output, _, mask = family.read(*result, dim, axis)
        return _model_cotangents(family, output[:wanted], mask[:wanted], kind, generator)

    ranks = ProcessGroup(distributed, group)
    return gradient_moment(model, loader, measure, classes, 2, max_samples, progress, ranks)


@dynamo_disabled
def mas(
    model: nn.Module,
    loader: Iterable[object],
    *,
    forward: Forward | None = None,
    batch_dim: int | None = None,
    class_dim: int | None = None,
    max_samples: int | None = None,
    progress: bool | None = None,
    distributed: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, Tensor]:
    """Return importances by name, as `fisher` does: the mean of `abs(grad(|output|**2))`.

    It needs no targets, and reads only their padding. The model is run and left as by `fisher`.

    Example:
        >>> model = nn.PReLU(init=1.0)  # |output|**2 is (weight * x)**2 for negative x
        >>> bs.continual.mas(model, [torch.tensor([[-1.0], [-3.0]])])
        {'weight': tensor([10.])}

    Args:
        model: any module.
        loader: yields `inputs`, or `(inputs, ...)`.
        forward: a function from `(model, batch)` to `(output, target)`, as for `fisher`.
        batch_dim: the axis of the samples in the output; by default 0, which is tested.
        class_dim: the axis of the output that labels and the mask lack, if they do not show it.
        max_samples: stop after this many, on each rank.
        progress: whether to show a bar; by default, in a terminal or notebook.
        distributed: take the mean over the samples of all the ranks, which must all make this call.
        group: those ranks; by default all.

    References:
        Aljundi et al., "Memory Aware Synapses: Learning what (not) to forget", ECCV, 2018.
    """
    check_options(batch_dim, class_dim, max_samples)
    check = functools.partial(check_output, loader) if batch_dim is None else None
    samples, dim = BatchAxis(unwrapped(model), forward, None, check), batch_dim or 0
    classes = ClassAxis(class_dim, dim)

    def measure(batch: Any, wanted: int | None) -> Cotangents:
        output, target, mask = samples.predict(batch)
        if _is_labelled(output, target, dim, class_dim):
            is_padded = getattr(mask, "ndim", 0) > 1 or bool((target.long() == IGNORED).any())
            axis = classes.find(output, target, mask, matters=is_padded)
            prediction = read_prediction(output, target, mask, dim, True, axis)
        else:
            prediction = read_prediction(output, None, mask, dim, False, class_dim)
        output = prediction.output[:wanted]
        return Cotangents.single(output, 2 * output.detach())

    ranks = ProcessGroup(distributed, group)
    return gradient_moment(model, loader, measure, classes, 1, max_samples, progress, ranks)


def _is_labelled(output: Any, target: Any, batch_dim: int, class_dim: int | None) -> bool:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    if target.is_floating_point() or not batch_dim < output.ndim == target.ndim + 1 > 1:
        return False
    axes = candidates(output.ndim, batch_dim) if class_dim is None else [class_dim]
    return any(
        target.shape == without(output.shape, axis) and output.shape[axis % output.ndim] > 1
        for axis in axes
        if axis % output.ndim != batch_dim
    )


def check_options(
    batch_dim: int | None = None,
    class_dim: int | None = None,
    max_samples: int | None = None,
    kind: str = "auto",
    likelihood: str | LossFunction = "categorical",
    **others: object,
) -> None:
    if batch_dim is not None:
        check_count("batch_dim", batch_dim, 0)
    check_class_dim(class_dim)
    if max_samples is not None:
        check_count("max_samples", max_samples)
    if kind not in _KINDS:
        raise ValueError(f"kind is {kind!r}, but must be one of {_KINDS}.")
    if isinstance(read_likelihood(likelihood), UserLoss) and kind in ("sampled", "exact"):
        raise ValueError(
            f"kind={kind!r} needs the model's distribution, which a loss function does not give. "
            "Name a likelihood, or pass kind='empirical'."
        )


def _model_cotangents(
    family: Likelihood, output: Tensor, mask: Tensor, kind: str, generator: torch.Generator | None
) -> Cotangents:
    """Return the cotangents of `output` [B, P, C] for targets that come from the model."""
    values, (batch, _, width) = output.detach(), output.shape
    sizes = mask.sum(1, keepdim=True) * width
    # Each sample decides for itself, so that the others in its batch make no difference.
    is_exact = sizes <= {"sampled": 0, "auto": AUTO_EXACT, "exact": torch.inf}[kind]
    sizes = sizes * is_exact
    if (count := int(sizes.max()) if batch else 0) > MAX_EXACT:
        raise ValueError(
            f"A sample has {count} outputs, but kind='exact' takes at most {MAX_EXACT}, as each "
            "costs a backward pass. Pass kind='sampled'."
        )
    drawn, sampled = mask & ~is_exact, torch.zeros_like(values)
    if len(chosen := values[drawn]):
        # One number for each position, in order, whatever the batch size or padding.
        source = "cpu" if generator is None else generator.device
        noise = torch.rand(len(chosen), generator=generator, dtype=torch.float64, device=source)
        sampled[drawn] = family.gradient(chosen, family.sample(chosen, noise))
    if not count:
        return Cotangents.single(output, sampled)
    places = (~mask).int().argsort(dim=1, stable=True)  # A sample's live positions come first.
    rows = torch.arange(batch, device=output.device).unsqueeze(1)

    def block(span: slice) -> Tensor:
        numbers = torch.arange(*span.indices(count), device=output.device).expand(batch, -1)
        place = places.gather(1, numbers // width)
        factors = family.fisher_factor(values[rows, place], numbers % width)
        stack = values.new_zeros(numbers.shape[1], *values.shape)
        stack[numbers - numbers[0, 0], rows, place] = factors * (numbers < sizes).unsqueeze(2)
        if not span.start:
            stack[0] += sampled
        return stack

    return Cotangents(output, block, count, mask.unsqueeze(2))
