"""Find which sample owns each token's cotangent, by measuring it on the graph at hand."""

from backsweep.per_sample._survey._attention import Attention
from backsweep.per_sample._survey._measure import Survey
from backsweep.per_sample._survey._precision import convolves_in_tf32
from backsweep.per_sample._survey._watches import (
    Cotangents,
    Elements,
    Rows,
    Watch,
    project,
    random_matrix,
    widened,
)

__all__ = [
    "Attention",
    "Cotangents",
    "Elements",
    "Rows",
    "Survey",
    "Watch",
    "convolves_in_tf32",
    "project",
    "random_matrix",
    "widened",
]
