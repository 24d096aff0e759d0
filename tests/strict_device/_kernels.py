"""Stand-ins for the kernels that CUDA has and the CPU lacks. Each counts as one launch."""

import functools
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from backsweep.kernels import Schedule, _reference
from tests import cudnn
from tests.strict_device._counts import one_launch

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")


def check_devices(operands):
    if any(isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves(operands)):
        raise RuntimeError("Expected all tensors to be on the same device, but got one on cpu")


def host_aliases(operands):
    return tree_map_only(torch.Tensor, lambda x: aten._to_cpu([x])[0], operands)


def _register(name, function):
    """Make `function`, of CPU tensors, the device's kernel for an operator."""

    def kernel(*arguments):
        check_devices(arguments)
        with one_launch():
            results = function(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
            return tree_map_only(torch.Tensor, lambda x: x.to("strict"), results)

    library.impl(name, kernel, "PrivateUse1")


def _with_tf32(function):
    """Return `function` on float32 operands with 10 bits of mantissa, if cuDNN may use TF32."""

    def rounded(x):
        if x.dtype != torch.float32 or x.ndim < 2:  # A bias enters no product.
            return x
        bits = (x.view(torch.int32) + 2**12) & -(2**13)
        return torch.where(x.isfinite(), bits.view(torch.float32), x)

    def run(*arguments):
        if torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32:
            arguments = tree_map_only(torch.Tensor, rounded, arguments)
        return function(*arguments)

    return run


# Triton's sweeps


def _is_schedule(value):
    return isinstance(value, Schedule)


def _sweep(name, *operands):
    # Only a schedule's batch_sizes belong on the host.
    check_devices(tree_map_only(Schedule, lambda s: s[:2], operands, is_leaf=_is_schedule))
    with one_launch():
        # On aliases in host memory, which is several times faster than through the fallback.
        getattr(_reference, name)(*host_aliases(operands))


SWEEPS = types.SimpleNamespace(
    **{name: functools.partial(_sweep, name) for name in ("forward", "tangent", "adjoint", "scan")}
)


# Convolutions


def _convolution_backward(cotangent, x, weight, *options):
    arguments = cotangent, x, weight, [cotangent.shape[1]], *options
    of_x, of_weight, of_bias = _with_tf32(aten.convolution_backward)(*arguments)
    if of_bias is not None:  # It is a plain sum.
        of_bias = cotangent.transpose(0, 1).flatten(1).sum(1)
    return of_x, of_weight, of_bias


_register("convolution_overrideable", _with_tf32(torch.convolution))
_register("convolution_backward_overrideable", _convolution_backward)


# The fused cells, which torch's cells use, and its layers when cuDNN is off


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, c, bias_ih=None, bias_hh=None):
    i, f, g, o = (_biased(from_input, bias_ih) + _biased(from_hidden, bias_hh)).chunk(4, 1)
    i, f, g, o = gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat(gates, 1)


def _lstm_cell_backward(dh, dc, c_before, c, gates, has_bias):
    if dh is dc is None:
        return None, None, None
    (i, f, g, o), squashed = gates.chunk(4, 1), c.tanh()
    dh, dc = (torch.zeros_like(c) if d is None else d for d in (dh, dc))
    dc = dc + dh * o * (1 - squashed**2)
    parts = dc * g * i * (1 - i), dc * c_before * f * (1 - f), dc * i * (1 - g**2)
    dz = torch.cat([*parts, dh * squashed * o * (1 - o)], 1)
    return dz, dc * f, dz.sum(0) if has_bias else None


def _gru_cell(from_input, from_hidden, h, bias_ih=None, bias_hh=None):
    xr, xz, xn = _biased(from_input, bias_ih).chunk(3, 1)
    hr, hz, hn = _biased(from_hidden, bias_hh).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, hn], 1)


def _gru_cell_backward(dh, saved, has_bias):
    r, z, n, h, hn = saved.chunk(5, 1)
    dn = dh * (1 - z) * (1 - n**2)
    dr, dz = dn * hn * r * (1 - r), dh * (h - n) * z * (1 - z)
    sides = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return *sides, dh * z, *(side.sum(0) if has_bias else None for side in sides)


_register("_thnn_fused_lstm_cell", _lstm_cell)
_register("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward)
_register("_thnn_fused_gru_cell", _gru_cell)
_register("_thnn_fused_gru_cell_backward", _gru_cell_backward)


# cuDNN


def _flatten_weights(*arguments):
    with one_launch():
        return cudnn.flatten(*arguments)


def _layers(mode, operator, x, *arguments):
    if not (torch.backends.cudnn.enabled and x.numel()):
        if torch.compiler.is_compiling():  # Tracers prefer the decomposition in Python.
            return operator.decompose(x, *arguments)
        return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, x, *arguments)
    return cudnn.layers(mode, x, *arguments)


library.impl("_cudnn_rnn_flatten_weight", _flatten_weights, "PrivateUse1")
_register("_cudnn_rnn", _with_tf32(cudnn.forward))
_register("_cudnn_rnn_backward", _with_tf32(cudnn.backward))
for mode in cudnn.MODES:
    for operator in (packet := getattr(aten, mode.lower())).input, packet.data:
        for key in "AutogradPrivateUse1", "PrivateUse1":
            library.impl(operator, functools.partial(_layers, mode, operator), key)
