"""Jacobian descent: update a model on several losses at once, without trading one for another."""

from backsweep._exports import set_public_module
from backsweep.descent._backward import backward
from backsweep.descent._cagrad import CAGrad
from backsweep.descent._imtl import IMTLG
from backsweep.descent._jacobian import gramian, jacobian
from backsweep.descent._mgda import MGDA
from backsweep.descent._pcgrad import PCGrad
from backsweep.descent._upgrad import DualProj, UPGrad
from backsweep.descent._weighting import Mean, Weighting

__all__ = [
    "IMTLG",
    "MGDA",
    "CAGrad",
    "DualProj",
    "Mean",
    "PCGrad",
    "UPGrad",
    "Weighting",
    "backward",
    "gramian",
    "jacobian",
]

set_public_module(globals())
