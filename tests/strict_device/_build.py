"""Compile `device.cpp`, once for each version of it and of torch."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")


@functools.cache
def load():
    installation = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + bytes(installation)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "backsweep-tests"
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"strict-device-{torch.__version__}-{key}.so"
    with FileLock(library.with_suffix(".lock")):  # One process builds, and the others wait.
        if not library.exists():
            _compile(installation, library.with_suffix(".part")).rename(library)
    loaded = ctypes.CDLL(str(library))
    loaded.strict_launches.restype = ctypes.c_long
    return loaded


def _compile(installation, target):
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        raise RuntimeError(
            f"The strict device is built with a C++20 compiler, and {compiler!r} was not found. "
            "Install g++ or clang++, or set CXX. The other tests (`make test`) need none."
        )
    options = "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", installation / "include"
    libraries = "-L", installation / "lib", "-lc10", "-ltorch_cpu"
    command = compiler, *options, SOURCE, "-o", target, *libraries
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{compiler} could not build the strict device:\n{result.stderr}")
    return target
