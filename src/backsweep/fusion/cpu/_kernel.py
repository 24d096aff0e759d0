"""Machine code for a job: compiled by Numba's LLVM, kept on disk, and loaded into the process."""

import functools
import hashlib
import logging
import os
import struct
import tempfile
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import torch
from llvmlite import binding as llvm
from numba.core.compiler_lock import global_compiler_lock
from numba.misc.appdirs import user_cache_dir

from backsweep._warnings import SlowPathWarning
from backsweep.fusion._function import outside_modes
from backsweep.fusion._graph import Unsupported
from backsweep.fusion._job import Job
from backsweep.fusion._lowering import lower
from backsweep.fusion.cpu._arithmetic import sleef_functions
from backsweep.fusion.cpu._emitter import ENTRY, emit_module
from backsweep.fusion.cpu._plan import Plan
from backsweep.kernels.cpu import describe_cpu, host_target

_log = logging.getLogger("backsweep")
_FRAME_BYTES = struct.Struct("<q")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Kernel(NamedTuple):
    address: int
    frame_bytes: int
    lanes: int
    engine: Any  # It owns the code.


_kernels: dict[Hashable, Kernel | str] = {}


def kernel_for(job: Job) -> Kernel:
    if (kernel := _kernels.get(signature := job.signature())) is None:
        with global_compiler_lock:
            try:
                kernel = _kernels.get(signature) or _build(job, signature)
            except Unsupported as obstacle:
                kernel = str(obstacle)
            _kernels[signature] = kernel
    if isinstance(kernel, str):
        raise Unsupported(kernel)
    return kernel


def cache_folder() -> Path:
    return Path(os.environ.get("BACKSWEEP_CACHE_DIR") or user_cache_dir("backsweep", False))


def _build(job: Job, signature: Hashable) -> Kernel:
    lanes = host_target().vector_bytes // job.dtype.itemsize
    name = hashlib.sha256(f"{signature!r}{_surroundings()}".encode()).hexdigest()
    path = cache_folder() / f"{name}.kernel"
    if (content := _read(path)) is None:
        _log.warning("backsweep is compiling %s, to keep in %s.", job.title, path.parent)
        plan = Plan(outside_modes(lower, job), lanes)
        code = outside_modes(_compile, str(emit_module(plan)))  # This thread hears Ctrl-C.
        _write(path, content := _FRAME_BYTES.pack(plan.frame_bytes) + code)

    for symbol, address in sleef_functions().items():
        llvm.add_symbol(symbol, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(content[_FRAME_BYTES.size :]))
    engine.finalize_object()
    [frame_bytes] = _FRAME_BYTES.unpack_from(content)
    return Kernel(engine.get_function_address(ENTRY), frame_bytes, lanes, engine)


def _target_machine() -> Any:
    triple, name, features = describe_cpu()
    return llvm.Target.from_triple(triple).create_target_machine(name, features, 2, jit=True)


def _compile(source: str) -> bytes:
    machine, module = _target_machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _surroundings() -> str:
    """Return all that a kernel depends on, besides its job."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(source.read_bytes())
    versions = torch.__version__, llvmlite.__version__
    return repr((digest.hexdigest(), versions, describe_cpu(), list(sleef_functions())))


def _read(path: Path) -> bytes | None:
    """Return what `_write` was given, unless the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    except OSError as error:
        _warn_not_cached(path.parent, error.strerror)


@functools.cache
def _warn_not_cached(folder: Path, reason: str) -> None:
    warnings.warn(
        f"backsweep cannot write to {folder} ({reason}), so every process compiles its kernels "
        "again. Set BACKSWEEP_CACHE_DIR to a writable folder.",
        SlowPathWarning,
        stacklevel=1,
    )
