"""Every gradient, through time: recurrent layers whose derivatives work in every mode."""

from backsweep import nn
from backsweep.kernels import backend
from backsweep.nn._conversion import convert, revert

__version__ = "0.1.0"

__all__ = ["backend", "convert", "nn", "revert"]
