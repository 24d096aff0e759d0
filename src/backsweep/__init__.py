"""Every gradient, through time: layers and ODE solvers whose derivatives work in every mode."""

from backsweep import continual, descent, nn, ode
from backsweep._exports import set_public_module
from backsweep._warnings import SlowPathWarning
from backsweep.diagnosis import Report, Result, check
from backsweep.kernels import backend
from backsweep.nn._conversion import convert, revert
from backsweep.nn._streams import detach, keep, reset
from backsweep.per_sample import Tape, record

__version__ = "0.1.0"

__all__ = [
    "Report",
    "Result",
    "SlowPathWarning",
    "Tape",
    "backend",
    "check",
    "continual",
    "convert",
    "descent",
    "detach",
    "keep",
    "nn",
    "ode",
    "record",
    "reset",
    "revert",
]

set_public_module(globals())
