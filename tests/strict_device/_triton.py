"""Importing this lets Triton's interpreter run the generated kernels on the strict device."""

import types

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from backsweep.compiler.backends.gpu.wide import _codegen
from backsweep.compiler.ir._symbolic_tensor import FUNCTIONS
from backsweep.kernels.triton import _runtime
from tests.strict_device._counts import one_launch
from tests.strict_device._kernels import check_devices, host_aliases

launches = []  # the grid of each


def _interpreted(function):
    def call(*operands):
        arrays = (torch.from_numpy(np.array(each.handle.data)) for each in operands)
        handle = TensorHandle(function(*arrays).numpy(), operands[0].dtype)
        return tl.tensor(handle, operands[0].type)

    return call


# The interpreter has no libdevice.
_NAMES = {name: name for name in (*FUNCTIONS, "tanh", "floor", "ceil", "trunc", "copysign")}
_NAMES |= {"div_rn": "div", "sqrt_rn": "sqrt", "rcp_rn": "reciprocal", "rint": "round"}
_codegen.libdevice = types.SimpleNamespace(
    **{name: _interpreted(getattr(torch, own)) for name, own in _NAMES.items()}
)


def _run(launch, run=_runtime.run):
    check_devices(launch.arguments)
    launches.append(launch.grid)
    with one_launch():
        return run(launch._replace(arguments=host_aliases(launch.arguments)))


_runtime.run = _run
