"""Private but for `record` and `Tape`. The gradients of many losses, from one autograd graph.

docs/architecture.md explains the method.
"""

from backsweep.per_sample._factored import Factored, Lookup, Outer
from backsweep.per_sample._folded import folded_jacobians, paired
from backsweep.per_sample._graph import Graph, differentiating, kind_of, members
from backsweep.per_sample._jacobian import HELD_BYTES, Jacobian, gramian_of
from backsweep.per_sample._losses import Losses, check_gramian_size, read_losses, separate_losses
from backsweep.per_sample._owners import NOBODY, Owners
from backsweep.per_sample._plan import STOPS, Overflow, StepsAsSamples
from backsweep.per_sample._pullback import Pullback, Seed, pull
from backsweep.per_sample._tape import (
    Tape,
    check_chunk_size,
    check_parameters,
    check_samples_are_local,
    record,
    record_untraced,
    sample_jacobian,
)
from backsweep.per_sample._terms import ALL, Dense, Term

__all__ = [
    "ALL",
    "HELD_BYTES",
    "NOBODY",
    "STOPS",
    "Dense",
    "Factored",
    "Graph",
    "Jacobian",
    "Lookup",
    "Losses",
    "Outer",
    "Overflow",
    "Owners",
    "Pullback",
    "Seed",
    "StepsAsSamples",
    "Tape",
    "Term",
    "check_chunk_size",
    "check_gramian_size",
    "check_parameters",
    "check_samples_are_local",
    "differentiating",
    "folded_jacobians",
    "gramian_of",
    "kind_of",
    "members",
    "paired",
    "pull",
    "read_losses",
    "record",
    "record_untraced",
    "sample_jacobian",
    "separate_losses",
]
