"""Sparse matrices in a kernel, one for each row: products, and differentiable linear solves."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backsweep.compiler.ir._elimination import Pattern, plan_elimination
from backsweep.compiler.ir._program import InPlace, Slots
from backsweep.compiler.ir._symbolic_tensor import SymTensor, as_one_operation, slots_of, symbol


def take(x: Tensor, places: Slots) -> Tensor:
    """Return `x[:, places]`, in the form that a kernel can differentiate."""
    return x.index_select(1, torch.from_numpy(np.ascontiguousarray(places)))


def sparse_product(pattern: Pattern, entries: Tensor, x: Tensor) -> Tensor:
    terms = entries * take(x, pattern.columns)
    return torch.zeros_like(x).index_add(1, torch.from_numpy(pattern.rows), terms)


class SparseFactors:
    """The LU factors of the matrix with `entries`, [1, n]."""

    def __init__(self, pattern: Pattern, entries: Tensor) -> None:
        assert isinstance(entries, SymTensor)
        self.pattern, self._entries, self._program = pattern, entries, entries.program
        self._plan = plan = plan_elimination(pattern)
        with torch.no_grad():
            padded = torch.nn.functional.pad(entries.detach(), (0, plan.size - entries.shape[1]))
            self._lower, factors = self._writable(padded)
            self._swaps, _ = self._writable(
                entries.new_zeros(1, len(plan.pairs) + 1, dtype=torch.bool)
            )
            self._run("factorise", plan.steps, *[self._lower] * 3, self._swaps)
            # With a unit diagonal, each substitution is a product and a difference.
            self._inverse = take(factors, plan.diagonal).reciprocal()
            scaled = take(factors, plan.upper[:, 2]) * take(self._inverse, plan.upper[:, 0])
            self._upper, _ = self._writable(torch.nn.functional.pad(scaled, (0, 1)))
        self._substitutions = np.column_stack([plan.upper[:, :2], np.arange(len(plan.upper))])

    def solve(self, b: Tensor, transposed: bool = False) -> Tensor:
        """Differentiable to any order, in `b` and in the entries."""
        return _Solve.apply(self, transposed, self._entries, b)  # type: ignore[no-any-return]

    def substitute(self, b: Tensor, transposed: bool) -> Tensor:
        plan, lower = self._plan, (self._lower, self._swaps)
        first, x = self._writable(b)
        if not transposed:
            self._run("eliminate", plan.pairs, first, first, *lower)
            second, x = self._writable(take(x, plan.pivot_rows) * self._inverse)
            self._run("subtract", self._substitutions, second, second, self._upper)
        else:
            self._run("subtract", self._substitutions[::-1, [1, 0, 2]], first, first, self._upper)
            second, x = self._writable(take(x * self._inverse, plan.pivot_rows.argsort()))
            self._run("eliminate_transposed", plan.pairs[::-1], second, second, *lower)
        return x

    def _writable(self, value: Any) -> tuple[Slots, Tensor]:
        slots = self._program.elementwise("copy", slots_of(value)[None], value.dtype)
        self._program.variables.update(slots.tolist())
        return slots, symbol(self._program, slots.copy(), value.shape, value.dtype)

    def _run(self, operation: str, table: Slots, *arrays: Slots) -> None:
        if len(table):
            self._program.append(InPlace(operation, list(arrays), table))


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factors: SparseFactors, transposed: bool, entries: Tensor, b: Tensor
    ) -> Tensor:
        again = functools.partial(_Solve.apply, factors, transposed)
        x = as_one_operation(again, [entries, b], lambda: factors.substitute(b, transposed))
        ctx.factors, ctx.transposed = factors, transposed
        ctx.save_for_backward(entries, x)
        return x  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        (entries, x), pattern = ctx.saved_tensors, ctx.factors.pattern
        of_b, of_entries = _Solve.apply(ctx.factors, not ctx.transposed, entries, cotangent), None
        if ctx.needs_input_grad[2]:
            left, right = (x, of_b) if ctx.transposed else (of_b, x)
            of_entries = take(-left, pattern.rows) * take(right, pattern.columns)
        return None, None, of_entries, of_b
