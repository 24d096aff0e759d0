"""Kernels for NVIDIA GPUs: a thread for each row, or for a wide cell Triton code.

`_codegen` emits a kernel as LLVM IR, `_assembler` makes machine code of that, and `_driver` loads
and launches it. A block is one warp. Its threads take every branch together, as the lanes of a
vector do, so they can sum a gradient anywhere, and always in the same order.
"""
