"""Kernels as LLVM code, with a row in each vector lane and groups of rows on threads."""
