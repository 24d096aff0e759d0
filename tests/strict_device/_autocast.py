"""Autocast, for the operators that torch's header lists for CUDA."""

import functools
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_HEADER = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
_KEY = torch.DispatchKey.AutocastPrivateUse1


def _operators(policy):
    listed = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", _HEADER, re.DOTALL)[1]
    for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
        yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _is_eligible(value):
    narrow = torch.float16, torch.bfloat16, torch.float32
    return isinstance(value, torch.Tensor) and value.dtype in narrow and not value.is_cpu


def _lower(arguments):
    return torch.get_autocast_dtype("strict")


def _full(arguments):
    return torch.float32


def _widest(arguments):
    dtypes = {each.dtype for each in tree_leaves(arguments) if _is_eligible(each)}
    return functools.reduce(torch.promote_types, dtypes, _lower(arguments))


def _cast_and_call(choose, operator, *arguments, **keywords):
    dtype = choose(arguments)
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_KEY)):
        cast = tree_map_only(_is_eligible, lambda x: x.to(dtype), arguments)
        return operator(*cast, **keywords)


_others, _listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, _KEY.name)
for choose, operators in (
    (_lower, [*_operators("LOWER_PRECISION_FP"), torch.ops.aten._cudnn_rnn.default]),
    (_full, [*_operators("FP32"), *_operators("FP32_SET_OPT_DTYPE")]),
    (_widest, _operators("PROMOTE")),
):
    for operator in operators:
        _listed.impl(operator, functools.partial(_cast_and_call, choose, operator), _KEY.name)
