"""Clipping finds a recurrent layer and another layer that give one input to different samples."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from benchmarks.cells import LayerNormGRU

LAYERS = {
    "built_in": lambda **options: bs.nn.GRU(3, 4, **options),
    "loop": lambda **options: bs.nn.Recurrence(LayerNormGRU(3, 4), **options),
    "compiled": lambda **options: bs.nn.Recurrence(LayerNormGRU(3, 4), compile=True, **options),
}


@pytest.mark.parametrize("lengths", [None, [5, 5, 2, 4]])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    "name", ["built_in", "loop", pytest.param("compiled", marks=pytest.mark.cpu_only)]
)
def test_rows_that_go_to_other_losses_are_found_in_any_layout(name, batch_first, lengths, device):
    model = nn.ModuleList([LAYERS[name](batch_first=batch_first), nn.Linear(3, 4)]).to(device)
    axis = 0 if batch_first else 1
    x = torch.randn(4, 5, 3, device=device).movedim(0, axis).contiguous()

    def clip(first, second, shift):
        with bs.record(model) as tape:
            terms = model[0](first, lengths=lengths)[0] * model[1](second).roll(shift, axis)
            losses = terms.sum((1 - axis, 2))
        return tape.clipped_sum(losses, 1.0)

    with pytest.raises(ValueError, match="samples are coupled"):
        clip(x, x, 1)
    words = (F.one_hot(torch.randint(3, x.shape[:2], device=device), 3).to(x) for _ in range(2))
    future = torch.cat([x.narrow(axis, 1, 3), torch.randn_like(x.narrow(axis, 0, 1))], axis)
    for sound in (x, x), (x, x.flip(1 - axis)), (x, future), words:
        assert all(each.isfinite().all() for each in clip(*sound, 0).values())
