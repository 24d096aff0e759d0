"""Keeping the compiler out of a block."""

import torch

from backsweep._dynamo import force_eager


def test_blocks_that_overlap_as_in_two_threads_leave_the_compiler_on():
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    first, second, zero = force_eager(), force_eager(), torch.zeros(())
    with second:
        with first:
            pass
        assert is_compiled(zero) == 0
    assert is_compiled(zero) == 1
