"""The GPU back end as `_launch` sees it."""

import struct
from array import array
from collections.abc import Container, Mapping, Sequence
from ctypes import c_void_p
from typing import Any

from torch import Tensor

from backsweep import _devices
from backsweep.compiler._spec import KernelSpec, Key
from backsweep.compiler._threads import outside_modes
from backsweep.compiler.backends import _cache
from backsweep.compiler.backends.gpu import _assembler
from backsweep.compiler.backends.gpu._codegen import emit_module
from backsweep.compiler.backends.gpu._driver import driver_of
from backsweep.compiler.backends.gpu._planning import WARP, ThreadPlan
from backsweep.compiler.backends.rows._emitter import ENTRY
from backsweep.compiler.backends.rows._launcher import RowLauncher, context_words
from backsweep.compiler.ir._graph import Unsupported
from backsweep.compiler.ir._scan import Scan

_FRAME_BYTES = struct.Struct("<q")
_PARAMETER_BYTES = 32_764  # CUDA's limit
_TASK_BYTES = 1 << 29  # of all blocks' frames and sums. Past it, a block takes several groups.


class Launcher(RowLauncher):
    def __init__(self, spec: KernelSpec, constants: Container[Key]) -> None:
        self._kernel, frame_bytes = _kernel_for(spec)
        super().__init__(spec, constants, frame_bytes, padding=1)

    def __call__(self, tensors: Mapping[Any, Tensor], groups: int | None) -> dict[Key, Tensor]:
        for each in tensors.values():  # An illegal access would end the process's use of the GPU.
            if each.device != self._device:
                raise Unsupported(f"its tensors are on both {self._device} and {each.device}")
        return super().__call__(tensors, groups)

    def tasks(self, rows: int, task_bytes: int) -> int:
        return max(min(-(-rows // WARP), _TASK_BYTES // max(task_bytes, 1)), 1)

    def run(self, context: "array[int]", tasks: int) -> None:
        driver_of(self._device).launch(self._kernel, tasks, WARP, context)


def _kernel_for(spec: KernelSpec) -> tuple[c_void_p, int]:
    device, words = spec.device, context_words(spec)
    if 8 * words > _PARAMETER_BYTES:
        count = len(spec.tensors)
        raise Unsupported(f"it reads {count:,} tensors, too many for a GPU (stack the small ones)")
    emulation = _devices.emulation_of(device)
    machine_code = emulation.machine_code if emulation else _assembler.machine_code

    def build() -> bytes:
        _cache.announce(spec.title)
        plan = ThreadPlan(outside_modes(spec.lower))
        with _cache.in_compiler():
            source = str(emit_module(plan, words))
        image: bytes = outside_modes(machine_code, source, _devices.capability(device))
        return _FRAME_BYTES.pack(plan.frame_bytes) + image

    def load(content: bytes) -> tuple[c_void_p, int]:
        kernel = driver_of(device).load(content[_FRAME_BYTES.size :], ENTRY)
        return kernel, _FRAME_BYTES.unpack_from(content)[0]

    processor = device.type, _devices.capability(device), emulation is None and _assembler.version()
    return _cache.cached((spec.signature(), processor), build, load, device)


def launch_wide(
    scan: Scan, inputs: Sequence[Tensor], results: Sequence[Tensor], groups: int
) -> None:
    """Fill `results`, with features in the lanes."""
    try:
        from backsweep.compiler.backends.gpu.wide._launch import launch  # Triton is slow to import.
    except ImportError as error:
        raise Unsupported(f"Triton cannot be imported ({error})") from error
    launch(scan, inputs, results, groups)
