"""The calls on which cuDNN's layers failed their users, on the default back end.

`benchmarks/failures.py` records what torch.nn does with the same calls.
"""

import pytest
import torch

import backsweep as bs
from benchmarks.failures import CALLS, example
from tests.oracle import assert_matches, loop


class Looped(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return loop(self.layer, x)


@pytest.mark.parametrize("cell", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("call", CALLS)
def test_call_is_right(call, cell, device):
    layer, x = example(cell, device)
    layer = bs.convert(layer)
    assert_matches(CALLS[call](layer, x), CALLS[call](Looped(layer), x), 1e-4)
