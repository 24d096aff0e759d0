"""The two schedules of a compiled cell, which its shapes would otherwise choose between."""

import math

from backsweep.compiler import _scan

SCHEDULES = "rows", "features"


def force_schedule(name, monkeypatch):
    monkeypatch.setattr(_scan, "_FEWEST_ROWS", 1 if name == "rows" else math.inf)
    monkeypatch.setattr(_scan, "_MOST_FEATURES", math.inf)
