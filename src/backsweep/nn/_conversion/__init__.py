"""`convert` and `revert`: changing the class of `torch.nn`'s layers to ours, and back."""

from backsweep.nn._conversion._convert import convert, revert
