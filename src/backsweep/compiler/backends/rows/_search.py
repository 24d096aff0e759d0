"""`searchsorted`, for one value."""

from collections.abc import Callable

import torch
from llvmlite import ir
from numba.core import cgutils

from backsweep.compiler.backends.rows._pointwise import compute
from backsweep.kernels.cpu import INDEX


def bisect(
    builder: ir.IRBuilder,
    entry: Callable[[ir.Value], ir.Value],
    length: ir.Value,
    value: ir.Value,
    dtype: torch.dtype,
    right: bool,
) -> ir.Value:
    """As in torch, NaN comes after everything."""
    low, high = (cgutils.alloca_once_value(builder, each) for each in (INDEX(0), length))
    builder.branch(test := builder.append_basic_block())
    builder.position_at_end(test)
    first, last = builder.load(low), builder.load(high)
    with builder.if_then(builder.icmp_signed("<", first, last)):
        middle = builder.lshr(builder.add(first, last), INDEX(1))
        relation = "gt" if right else "ge"
        is_past = compute(builder, relation, [entry(middle), value], dtype, torch.bool)
        builder.store(builder.select(is_past, first, builder.add(middle, INDEX(1))), low)
        builder.store(builder.select(is_past, middle, last), high)
        builder.branch(test)
    return first
