"""The diagonal of the Fisher information, and MAS's importance, from each sample's gradient.

Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", 2017. Aljundi et al.,
"Memory Aware Synapses", 2018.

A sample's log-likelihood is the sum over its positions. Their scores are independent under the
model, so the exact Fisher is a sum of squares over every position and class.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from backsweep._eager import eagerly
from backsweep._team import Team
from backsweep.continual._evaluation import Forward, predict
from backsweep.continual._importance import Cotangents, check_count, mean_power
from backsweep.continual._likelihoods import Likelihood, LossFunction, observed, read_likelihood
from backsweep.continual._prediction import Prediction, read_prediction

AUTO_EXACT = 20  # outputs of a sample
MAX_EXACT = 2**16
_KINDS = "auto", "empirical", "sampled", "exact"


@eagerly
def fisher(
    model: nn.Module,
    loader: Iterable[Any],
    kind: str = "auto",
    likelihood: str | LossFunction = "categorical",
    *,
    forward: Forward | None = None,
    batch_dim: int = 0,
    max_samples: int | None = None,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
    distributed: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, Tensor]:
    """Return the diagonal Fisher of each parameter by name: a mean over samples.

    ```python
    importance = bs.continual.fisher(model, loader)
    ```

    The model runs in eval mode, and each batch starts from a reset. Its modes, buffers, `.grad` and
    live state are left as they were. Frozen and unused parameters get zeros.

    Args:
        loader: yields `(inputs, target, ...)`.
        kind: `"empirical"` uses the targets, `"sampled"` draws them from the model, and `"exact"`
            takes the expectation over those. `"auto"` is exact for a sample with up to 20 outputs,
            and otherwise sampled.
        likelihood: `"categorical"` for logits with the classes last, where the label -100 is
            padding; `"bernoulli"` for a logit at each element; `"gaussian"` for means, with unit
            variance; or a function from `(output, target)` to each sample's loss, which is always
            empirical.
        forward: a function from `(model, batch)` to `(output, target)`, or to
            `(output, target, mask)` with booleans that are true where the output counts.
        batch_dim: the axis of the samples in the output, the target and the mask.
        max_samples: stop after this many, on each rank.
        generator: draws the sampled targets; by default PyTorch's own on the CPU.
        progress: whether to show a bar; by default, in a terminal or notebook.
        distributed: if `torch.distributed` is initialised, take the mean over the samples of all
            the ranks, which must all make this call.
        group: those ranks; by default all.
    """
    check_options(batch_dim, max_samples, kind, likelihood)
    family = read_likelihood(likelihood)

    def measure(model: nn.Module, batch: Any, wanted: int | None) -> Cotangents:
        result = predict(model, batch, forward)
        if kind == "empirical" or not isinstance(family, Likelihood):
            output, slope = observed(family, *result, batch_dim)
            return Cotangents.single(*(t[:wanted] if wanted else t for t in (output, slope)))
        return _expected(family, family.read(*result, batch_dim).first(wanted), kind, generator)

    return mean_power(model, loader, measure, 2, max_samples, progress, Team(distributed, group))


@eagerly
def mas(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    forward: Forward | None = None,
    batch_dim: int = 0,
    max_samples: int | None = None,
    progress: bool | None = None,
    distributed: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> dict[str, Tensor]:
    """Return the mean over samples of the absolute gradient of the output's squared norm.

    It needs no targets, and reads only their padding. The arguments are those of `fisher`.
    """
    check_options(batch_dim, max_samples)

    def measure(model: nn.Module, batch: Any, wanted: int | None) -> Cotangents:
        output, target, mask = predict(model, batch, forward)
        is_labelled = (
            isinstance(target, Tensor)
            and isinstance(output, Tensor)
            and not target.is_floating_point()
            and target.ndim > batch_dim
            and target.shape == output.shape[:-1]
            and output.shape[-1] > 1
        )
        target = target if is_labelled else None
        output = read_prediction(output, target, mask, batch_dim, is_labelled).output[:wanted]
        return Cotangents.single(output, 2 * output.detach())

    return mean_power(model, loader, measure, 1, max_samples, progress, Team(distributed, group))


def check_options(
    batch_dim: int = 0,
    max_samples: int | None = None,
    kind: str = "auto",
    likelihood: str | LossFunction = "categorical",
    **others: object,
) -> None:
    check_count("batch_dim", batch_dim, 0)
    if max_samples is not None:
        check_count("max_samples", max_samples)
    if kind not in _KINDS:
        raise ValueError(f"kind is {kind!r}, but must be one of {_KINDS}.")
    if not isinstance(read_likelihood(likelihood), Likelihood) and kind in ("sampled", "exact"):
        raise ValueError(
            f"kind={kind!r} needs the model's distribution, which a loss function does not give. "
            "Name a likelihood, or pass kind='empirical'."
        )


def _expected(
    family: Likelihood, prediction: Prediction, kind: str, generator: torch.Generator | None
) -> Cotangents:
    """Return the cotangents for targets that come from the model."""
    output, _, mask = prediction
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
        sampled[drawn] = family.slope(chosen, family.draw(chosen, noise))
    if not count:
        return Cotangents.single(output, sampled)
    places = (~mask).int().argsort(dim=1, stable=True)  # A sample's live positions come first.
    rows = torch.arange(batch, device=output.device).unsqueeze(1)

    def some(span: slice) -> Tensor:
        numbers = torch.arange(*span.indices(count), device=output.device).expand(batch, -1)
        place = places.gather(1, numbers // width)
        roots = family.root(values[rows, place], numbers % width) * (numbers < sizes).unsqueeze(2)
        stack = values.new_zeros(numbers.shape[1], *values.shape)
        stack[numbers - numbers[0, 0], rows, place] = roots
        if not span.start:
            stack[0] += sampled
        return stack

    return Cotangents(output, some, count, mask.unsqueeze(2))
