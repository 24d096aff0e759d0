"""Private. `check`: every gradient mode, tried on any model and compared with differences."""

from backsweep.diagnosis._check import check
from backsweep.diagnosis._report import Report, Result
