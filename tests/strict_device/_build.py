"""Compile the C++ files, once for each version of them and of torch."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

_TORCH = Path(torch.__file__).parent


@functools.cache
def load():
    options = "-isystem", _TORCH / "include", "-L", _TORCH / "lib", "-lc10", "-ltorch_cpu"
    loaded = _library("device.cpp", options)
    loaded.strict_launches.restype = ctypes.c_long
    return loaded


@functools.cache
def load_warp():
    loaded = _library("warp.cpp", ())
    loaded.strict_run_block.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    loaded.strict_run_block.restype = ctypes.c_bool
    return loaded


def _library(name, options):
    source = Path(__file__).with_name(name)
    key = hashlib.sha256(source.read_bytes() + bytes(_TORCH)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "backsweep-tests"
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"strict-{source.stem}-{torch.__version__}-{key}.so"
    with FileLock(library.with_suffix(".lock")):  # One process builds, and the others wait.
        if not library.exists():
            _compile(source, options, library.with_suffix(".part")).rename(library)
    return ctypes.CDLL(str(library))


def _compile(source, options, target):
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        raise RuntimeError(
            f"The strict device is built with a C++20 compiler, and {compiler!r} was not found. "
            "Install g++ or clang++, or set CXX. The other tests (`make test`) need none."
        )
    command = compiler, "-std=c++20", "-O1", "-shared", "-fPIC", source, "-o", target, *options
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{compiler} could not build the strict device:\n{result.stderr}")
    return target
