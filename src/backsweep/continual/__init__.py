"""Continual learning: train on one task after another, without forgetting the earlier ones."""

from backsweep._exports import set_public_module
from backsweep.continual._importance._fisher import fisher, mas
from backsweep.continual._methods._ewc import EWC, MAS
from backsweep.continual._methods._gem import AGEM, GEM
from backsweep.continual._methods._lwf import LwF
from backsweep.continual._methods._penalty import Penalty
from backsweep.continual._methods._replay import Replay
from backsweep.continual._methods._si import SI
from backsweep.continual._metrics import AccuracyMatrix, accuracy

__all__ = [
    "AGEM",
    "EWC",
    "GEM",
    "MAS",
    "SI",
    "AccuracyMatrix",
    "LwF",
    "Penalty",
    "Replay",
    "accuracy",
    "fisher",
    "mas",
]

set_public_module(globals())
