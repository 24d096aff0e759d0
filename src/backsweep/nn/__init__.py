"""Recurrent layers and cells that replace those of `torch.nn`, and layers that carry state."""

from backsweep._exports import set_public_module
from backsweep.nn._cells import GRUCell, LSTMCell, RNNCell
from backsweep.nn._conversion._subclasses import _blank_converted  # noqa: F401
from backsweep.nn._layers import GRU, LSTM, RNN
from backsweep.nn._recurrence import Recurrence
from backsweep.nn._state._stateful import Stateful

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "Recurrence", "Stateful"]

set_public_module(globals(), "_blank_converted")
