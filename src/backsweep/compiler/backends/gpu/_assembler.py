"""From LLVM IR to a GPU's machine code, with what a CUDA build of torch installs.

llvmlite has the NVPTX target. NVIDIA's assembler and its elementary functions come with Triton.
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from backsweep.compiler.backends._cache import CompilerFailure, in_compiler, optimise
from backsweep.compiler.backends.rows._pointwise import NVPTX

_TARGET = "sm_80"  # Its PTX serves any later GPU too.
_BLACKWELL = 10


def version() -> str:
    import triton

    return f"Triton {triton.__version__}"


def machine_code(source: str, capability: tuple[int, int]) -> bytes:
    return assemble(to_ptx(source), capability)


@in_compiler()
def to_ptx(source: str) -> str:
    machine, module = target_machine(), llvm.parse_assembly(source)
    library = llvm.parse_bitcode(_libdevice())
    library.triple, library.data_layout = module.triple, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"  # so that only those in use are linked
    module.link_in(library)
    optimise(module, machine)
    # This version allows 32 KB of parameters. An older LLVM cannot be asked for it.
    return re.sub(r"(?m)^\.version .*", ".version 8.1", machine.emit_assembly(module))


@in_compiler("ptxas")
def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Return a cubin."""
    from triton import knobs

    tool = knobs.nvidia.ptxas_blackwell if capability[0] >= _BLACKWELL else knobs.nvidia.ptxas
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, "ascii")
        options = "--fmad=false", "--gpu-name=sm_{}{}".format(*capability)
        command = tool.path, *options, source, "--output-file", target
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip().partition("\n")[0]
            raise CompilerFailure(f"ptxas fails to assemble it ({cause})")
        return target.read_bytes()


@functools.cache
def _libdevice() -> bytes:
    import triton

    return (Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc").read_bytes()


def target_machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(NVPTX).create_target_machine(_TARGET, "", 2)
