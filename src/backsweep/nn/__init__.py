"""Recurrent layers and cells that replace those of `torch.nn`, and layers that carry state."""

from backsweep.nn._cells import GRUCell, LSTMCell, RNNCell
from backsweep.nn._conversion._subclasses import _blank_converted  # noqa: F401
from backsweep.nn._layers import GRU, LSTM, RNN
from backsweep.nn._recurrence import Recurrence
from backsweep.nn._state._stateful import Stateful

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "Recurrence", "Stateful"]

# Pickles name the public path, so that saved models outlive any move of the private one.
for _name in *__all__, "_blank_converted":
    globals()[_name].__module__ = __name__
