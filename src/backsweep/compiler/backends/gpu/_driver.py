"""The calls of CUDA's driver that load and launch a kernel, in torch's context and stream."""

import contextlib
import ctypes
import functools
from array import array
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

import torch

from backsweep import _devices
from backsweep.compiler.backends._cache import CompilerFailure

_HANDLE = POINTER(c_void_p)
_ARGUMENTS: dict[str, list[Any]] = {
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuModuleLoadData": [_HANDLE, c_void_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE],
}


class Driver:
    """That of one device, which torch has initialised. Each error is a `CompilerFailure`."""

    def __init__(self, device: torch.device) -> None:
        emulation, self._device = _devices.emulation_of(device), device
        try:
            library = emulation.driver if emulation else ctypes.CDLL("libcuda.so.1")
            self._functions = {name: getattr(library, name) for name in _ARGUMENTS}
        except (OSError, AttributeError) as error:
            raise CompilerFailure(f"CUDA's driver fails to load ({error})") from error
        for name, arguments in _ARGUMENTS.items():
            self._functions[name].argtypes = arguments
        handle, self._context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(handle), device.index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), handle)
        self._loaded: dict[bytes, c_void_p] = {}  # for good: a launch may still be running

    def load(self, image: bytes, name: str) -> c_void_p:
        """Return the kernel `name` of a cubin."""
        if image not in self._loaded:
            module, kernel = c_void_p(), c_void_p()
            with self._current():
                self._call("cuModuleLoadData", byref(module), image)
                self._call("cuModuleGetFunction", byref(kernel), module, name.encode())
            self._loaded[image] = kernel
        return self._loaded[image]

    def launch(self, kernel: c_void_p, blocks: int, threads: int, argument: "array[int]") -> None:
        """Queue a kernel that has one parameter. The driver copies it before this returns."""
        stream, parameters = _devices.stream(self._device), c_void_p(argument.buffer_info()[0])
        shape = blocks, 1, 1, threads, 1, 1
        with self._current():
            self._call("cuLaunchKernel", kernel, *shape, 0, stream, byref(parameters), None)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """The thread may have another device's context, or as autograd's may, none yet."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._functions["cuCtxPopCurrent_v2"](byref(c_void_p()))

    def _call(self, name: str, *arguments: Any) -> None:
        if code := self._functions[name](*arguments):
            self._functions["cuGetErrorString"](code, byref(text := c_char_p()))
            cause = text.value.decode() if text.value else f"error {code}"
            raise CompilerFailure(f"CUDA's driver refuses its kernel ({name}: {cause})")


driver_of = functools.cache(Driver)
