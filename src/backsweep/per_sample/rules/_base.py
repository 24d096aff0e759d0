"""What a rule is.

A rule serves a node that applies the same weights to every token. Once each token's owner is known,
the cotangent of one backward pass gives every sample's gradient of those weights. See Goodfellow,
"Efficient Per-Example Gradient Computations", arXiv:1510.01799, 2015.
"""

import abc
import contextlib
from collections.abc import Collection

from torch import Tensor
from torch.autograd.graph import Node

from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.jacobian._blocks import JacobianBlock
from backsweep.per_sample.ownership._monitors import Cotangents, NodeMonitor


class TapeRule(NodeMonitor, abc.ABC):
    """A rule, applied to one node. As a monitor it shows who owns the node's tokens.

    Args:
        slots: the node's edges that the rule covers and that lead to a parameter.
    """

    x: Tensor | None = None  # the layer's input, if it was saved
    # Whether a token's numbers are mixed. If not, several samples may lie side by side in one.
    mixes_token = True

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node)
        self.slots = slots

    @property
    def input_slots(self) -> Collection[int]:
        """The node's edges from which `x` may have come."""
        return range(len(self.node.next_functions))

    @property
    def inputs(self) -> list[Tensor]:
        """`x`, and any other input that has the same tokens."""
        return [] if self.x is None else [self.x]

    def owners_of_input(self, of_token: Array) -> Array:
        """Return the owners of `x`, given those of the rows of the sketch."""
        return of_token

    @abc.abstractmethod
    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        """Return a block for each of `slots`, given the owner of each row of the sketch."""

    def request(self, readback: Readback) -> None:
        """Ask for what `blocks` will need on the host."""

    def capturing(self) -> contextlib.AbstractContextManager[object]:
        """Surround a pass whose cotangents will be given to `capture`."""
        return contextlib.nullcontext()

    def capture(self, cotangents: Cotangents) -> dict[int, Tensor]:
        """Return what `blocks` needs of a pass, in a form that vmap can return."""
        return {place: tensor for place, tensor in enumerate(cotangents) if tensor is not None}

    def restore(self, captured: dict[int, Tensor]) -> None:
        """Make `blocks` give those of the pass that `capture` saw."""
        self.cotangents = [captured.get(place) for place in range(len(self.cotangents))]
