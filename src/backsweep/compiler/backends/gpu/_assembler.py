"""From LLVM IR to a GPU's machine code, with what a CUDA build of torch installs.

llvmlite has the NVPTX target. NVIDIA's assembler and its elementary functions come with Triton.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from backsweep.compiler.backends._cache import CompilerFailure, in_compiler, optimise
from backsweep.compiler.backends.rows._pointwise import NVPTX

# PTX runs on any later GPU too. Version 8.1 allows 32 KB of parameters.
_TARGET, _PTX_VERSION = "sm_80", "+ptx81"
_BLACKWELL = 10


class Binary(NamedTuple):
    """A cubin, and the assembler's account of one thread."""

    image: bytes
    registers: int
    spilled_bytes: int  # that it stores
    stack_bytes: int


def version() -> str:
    import triton

    return f"Triton {triton.__version__}"


@in_compiler()
def to_ptx(source: str) -> str:
    machine, module = _target_machine(), llvm.parse_assembly(source)
    library = llvm.parse_bitcode(_libdevice())
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # so that only those in use are linked
    module.link_in(library)
    optimise(module, machine)
    return str(machine.emit_assembly(module))


@in_compiler("ptxas")
def assemble(ptx: str, capability: tuple[int, int]) -> Binary:
    from triton import knobs

    tool = knobs.nvidia.ptxas_blackwell if capability[0] >= _BLACKWELL else knobs.nvidia.ptxas
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, "ascii")
        options = "--verbose", "--fmad=false", "--gpu-name=sm_{}{}".format(*capability)
        command = tool.path, *options, source, "--output-file", target
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().partition("\n")[0]
            raise CompilerFailure(f"ptxas fails to assemble it ({cause})")
        figures = "registers", "bytes spill stores", "bytes stack frame"
        found = (
            max(map(int, re.findall(rf"(\d+) {x}", result.stderr)), default=0) for x in figures
        )
        return Binary(target.read_bytes(), *found)


@functools.cache
def _libdevice() -> bytes:
    import triton

    return (Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc").read_bytes()


def _target_machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(NVPTX).create_target_machine(_TARGET, _PTX_VERSION, 2)
