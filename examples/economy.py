"""Six quarterly series of the US economy, for the forecasting examples. See data/README.md."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

SERIES = "GDP", "consumption", "investment", "inflation", "unemployment", "interest rate"
TRAINING_QUARTERS = 160  # to early 1999; the 42 that follow are held out


def quarters() -> Tensor:
    """Return [202, 6]: growth rates or changes, standardised on the training quarters."""
    table = np.genfromtxt(Path(__file__).parent / "data/macrodata.csv", delimiter=",", names=True)
    growth = [np.diff(np.log(table[name])) for name in ("realgdp", "realcons", "realinv", "cpi")]
    changes = [np.diff(table[name]) for name in ("unemp", "tbilrate")]
    series = torch.tensor(np.stack(growth + changes, 1), dtype=torch.float32)
    deviation, mean = torch.std_mean(series[:TRAINING_QUARTERS], 0)
    return (series - mean) / deviation
