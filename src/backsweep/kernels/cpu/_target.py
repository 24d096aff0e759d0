"""The vector unit that code is generated for."""

import functools
from typing import NamedTuple

from numba.core.registry import cpu_target


class Target(NamedTuple):
    name: str
    vector_bytes: int
    tile_vectors: int  # across a matmul tile: 2 fills 16 registers, 4 fills 32


AVX512 = Target("AVX-512", 64, 4)
AVX = Target("AVX", 32, 2)
NEON = Target("NEON", 16, 4)
BASELINE = Target("128-bit", 16, 2)


@functools.cache
def describe_cpu() -> tuple[str, str, str]:
    """Return the triple, CPU and features that Numba compiles for, after `NUMBA_CPU_NAME`."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def target_for(triple: str, features: str) -> Target:
    if triple.startswith(("aarch64", "arm64")):
        return NEON
    flags = features.split(",")
    return AVX512 if "+avx512f" in flags else AVX if "+avx" in flags else BASELINE


@functools.cache
def host_target() -> Target:
    triple, _, features = describe_cpu()
    return target_for(triple, features)
