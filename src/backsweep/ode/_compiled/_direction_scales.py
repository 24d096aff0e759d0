"""The scales of a compiled solve's direction, from the tape of an earlier run."""

import torch
from torch import Tensor

from backsweep import compiler
from backsweep.ode._autodiff._directions import POINTS, direction, scale_for
from backsweep.ode._autodiff._row_derivatives import row_gradients
from backsweep.ode._compiled._problem import TapeEntry
from backsweep.ode._indexing import select, take
from backsweep.ode._problem._time_span import Clock


def scales_from_tape(
    field: compiler.TracedFunction, clock: Clock, tape: dict[str, Tensor], taped: Tensor
) -> dict[int, Tensor]:
    """Return them as `directions` takes them. All the points go through `field` as one batch."""
    count, batch = POINTS + 1, len(taped)
    slots = torch.arange(count, device=taped.device) * (taped[:, None] - 1).clamp(min=0) // POINTS
    steps, *rest = (select(taped > 0, take(each, slots), 0.0) for each in tape.values())
    t = clock.orient(steps[..., TapeEntry._fields.index("t_first")]).to(clock.dtype)
    t, u, *modes = (each.transpose(0, 1).flatten(0, 1) for each in (t, *rest))
    places = [place for place, each in enumerate(field.tensors) if each.requires_grad]
    arguments = [each.detach().expand(batch, -1).repeat(count, 1) for each in field.arguments]
    tensors = [*arguments, *(each.detach() for each in field.weights)]

    def projected(*copies: Tensor) -> Tensor:
        swaps = dict(zip(places, copies, strict=True))
        function = field.with_tensors([swaps.get(n, each) for n, each in enumerate(tensors)])
        return function(t, u, *modes)[0] * direction(u.shape, 0, u)

    _, *gradients = row_gradients(projected, *(tensors[place] for place in places))
    scales = {}
    for place, gradient in zip(places, gradients, strict=True):
        size, like = gradient.abs().nan_to_num(0, 0, 0), field.tensors[place]
        if place < len(arguments):
            size, numbers = size.unflatten(0, (-1, len(like))).amax(0), like[0].numel()
        else:
            size, numbers = size.amax(1).unsqueeze(0) / len(u) ** 0.5, like.numel()
        scales[place] = scale_for(size, u, numbers)
    return scales
