"""Recurrent layers that replace those of `torch.nn`."""

from backsweep.nn._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN"]

# Pickles name the public path, so that saved models outlive any move of the private one.
GRU.__module__ = LSTM.__module__ = RNN.__module__ = __name__
