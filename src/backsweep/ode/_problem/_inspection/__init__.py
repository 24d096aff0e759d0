"""What the user's functions do, from one traced call: their switches, and any rows that mix."""

from backsweep.ode._problem._inspection._condition_times import (
    SAWTOOTHS,
    instants_tested,
    shortest_period,
)
from backsweep.ode._problem._inspection._coupling import mixes_rows
from backsweep.ode._problem._inspection._dataflow import STATE, TIME, Dataflow, dataflow
from backsweep.ode._problem._inspection._discontinuities import JUMPS, KINKED
from backsweep.ode._problem._inspection._switched_field import SwitchedField, TooFewModes
from backsweep.ode._problem._inspection._switches import FEW_KINKS, find_switches
from backsweep.ode._problem._inspection._trace import CallTrace, trace
