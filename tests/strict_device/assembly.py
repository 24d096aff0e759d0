"""Compile the kernels that the strict device runs for real GPUs too, with NVIDIA's assembler."""

import contextlib
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import torch

CAPABILITIES = (8, 0), (9, 0)


class Usage(NamedTuple):
    """Of one thread. What does not fit in its registers spills to its stack."""

    registers: int
    stack_bytes: int


def usage_of(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        report = subprocess.check_output(command, text=True)
    return Usage(*(max(map(int, re.findall(rf"{x}:(\d+)", report))) for x in ("REG", "STACK")))


@contextlib.contextmanager
def assembled(triton=None):
    """Yield a list, which gets each kernel that the block compiles as a `Usage` for each GPU.

    Args:
        triton: a folder with another release of it, to compile with.
    """
    from backsweep.compiler.backends.gpu.wide import _launch
    from tests.strict_device import driver

    found, kernel_of = [], _launch.kernel_of

    def of_rows(source):
        found.append(compiler.submit(_compile_llvm, source).result())

    @functools.cache
    def of_features(source):
        found.append(compiler.submit(_compile_triton, source).result())
        return kernel_of(source)

    # A process either interprets Triton's kernels or compiles them.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, [triton]) as compiler:
        driver.watchers.append(of_rows)
        _launch.kernel_of = of_features
        try:
            yield found
        finally:
            _launch.kernel_of = kernel_of
            driver.watchers.remove(of_rows)


def _start(triton):
    assert "triton" not in sys.modules
    os.environ["TRITON_INTERPRET"] = "0"
    sys.path[:0] = [triton] if triton else []


def _compile_llvm(source):
    from backsweep.compiler.backends.gpu import _assembler

    ptx = _assembler.to_ptx(source)
    return [usage_of(_assembler.assemble(ptx, each)) for each in CAPABILITIES]


def _compile_triton(source):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from backsweep.compiler.backends.gpu.wide._launch import OPTIONS, kernel_of

    def compile_for(number):
        stand_in = SimpleNamespace(
            get_current_device=lambda: number,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", number, 32),
        )
        driver.set_active(stand_in)
        tables = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
        first, other = (
            kernel_of(source).warmup(*tables, *sizes, grid=(1,), **OPTIONS)
            for sizes in ((1, 1, 1, 0), (16, 48, 7, 1))
        )
        assert first is other, "Another batch or length has compiled it again."
        # Such a load could pass a barrier. Only libdevice's tables are safe to read so.
        assert "ld.global.nc" not in first.asm["ptx"] or "__cudart" in first.asm["ptx"]
        return usage_of(first.asm["cubin"])

    return [compile_for(10 * major + minor) for major, minor in CAPABILITIES]
