"""A stand-in for CUDA's driver, which runs a GPU kernel's own LLVM IR on the host.

It is optimised for the GPU, and then only names change: NVIDIA's intrinsics become those of
`warp.cpp`, and libdevice's functions libm's. The calls have the C signatures of cuda.h, so the real
launcher passes its arguments as it would.
"""

import ctypes
import re
import threading
import types
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

from llvmlite import binding as llvm

from tests.strict_device._build import load_warp
from tests.strict_device._counts import one_launch

INTRINSICS = "read_ptx_sreg_tid_x", "read_ptx_sreg_ctaid_x", "vote_any_sync", "bar_warp_sync"
ERRORS = {
    1: b"invalid argument",
    201: b"invalid device context",
    500: b"named symbol not found",
    701: b"too many resources requested for launch",
    719: b"unspecified launch failure",
}
CONTEXT, STREAM = 0x7F00_0000_C0DE, 0x7F00_0000_57EA  # Both need all 64 bits.

launches = []  # the blocks of each
failures = {}  # for tests to set: the error that a function is to return
watchers = []  # each is called with the source of every kernel that is compiled

_engines, _contexts, _one_at_a_time = [], threading.local(), threading.Lock()
DRIVER = types.SimpleNamespace()


def _machine():
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    return target.create_target_machine(llvm.get_host_cpu_name(), features, 0, jit=True)


def machine_code(source, capability):
    """Return an object file for the host, after its length."""
    from backsweep.compiler.backends._cache import optimise
    from backsweep.compiler.backends.gpu import _assembler

    for watcher in watchers:
        watcher(source)
    optimise(module := llvm.parse_assembly(source), _assembler.target_machine())
    source = re.sub(
        r'"target-(cpu|features)"=".*?"|target (datalayout|triple) = .*', "", str(module)
    )
    source = re.sub(r"llvm\.nvvm\.([\w.]+)", lambda x: "strict_" + x[1].replace(".", "_"), source)
    source = re.sub(r"__nv_|ptx_kernel| byval(\(.*?\))?| addrspace\(\d\)", "", source)
    module, machine = llvm.parse_assembly(source.replace("addrspacecast", "bitcast")), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    code = machine.emit_object(module)
    return len(code).to_bytes(8, "little") + code


def _exported(*arguments, needs_context=False):
    def export(function):
        def checked(*given):
            if needs_context and not getattr(_contexts, "depth", 0):
                return 201
            return failures.get(function.__name__) or function(*given) or 0

        setattr(DRIVER, function.__name__, ctypes.CFUNCTYPE(c_int, *arguments)(checked))

    return export


@_exported(c_int, POINTER(c_char_p))
def cuGetErrorString(code, text):
    text[0] = ERRORS[code]


@_exported(POINTER(c_int), c_int)
def cuDeviceGet(device, ordinal):
    device[0] = ordinal


@_exported(POINTER(c_void_p), c_int)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = CONTEXT


@_exported(c_void_p)
def cuCtxPushCurrent_v2(context):
    _contexts.depth = getattr(_contexts, "depth", 0) + 1
    return 201 * (context != CONTEXT)


@_exported(POINTER(c_void_p), needs_context=True)
def cuCtxPopCurrent_v2(context):
    _contexts.depth -= 1


@_exported(POINTER(c_void_p), c_void_p, needs_context=True)
def cuModuleLoadData(module, image):
    for name in (f"strict_{each}" for each in INTRINSICS):
        llvm.add_symbol(name, ctypes.cast(getattr(load_warp(), name), c_void_p).value)
    code = ctypes.string_at(image + 8, int.from_bytes(ctypes.string_at(image, 8), "little"))
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    module[0] = len(_engines)


@_exported(POINTER(c_void_p), c_void_p, c_char_p, needs_context=True)
def cuModuleGetFunction(function, module, name):
    function[0] = _engines[module - 1].get_function_address(name.decode())
    return 500 * (not function[0])


@_exported(c_void_p, *[c_uint] * 7, c_void_p, *[POINTER(c_void_p)] * 2, needs_context=True)
def cuLaunchKernel(function, blocks, *rest):
    *shape, stream, parameters, extra = rest
    if not 0 < blocks < 2**31 or shape != [1, 1, 32, 1, 1, 0] or stream != STREAM or extra:
        return 1
    launches.append(blocks)
    with _one_at_a_time, one_launch():
        for block in reversed(range(blocks)):
            if not load_warp().strict_run_block(function, parameters[0], block):
                return 719
    return 0
