"""Importing this lets a gloo group take the strict device's tensors, as NCCL takes a GPU's."""

import functools
import warnings

import torch
from torch import distributed as dist

from tests.strict_device import DEVICE  # noqa: F401
from tests.strict_device._counts import one_launch
from tests.strict_device._kernels import check_devices, host_aliases


def _on_host(operator, tensors, *arguments, **options):
    with one_launch():
        results = operator(*host_aliases((tensors, *arguments)), **options)
    return (tensors, results[1]) if isinstance(results, tuple) else results  # with the work


def _without_host_tensors(function, *tensors, **options):
    check_devices(tensors)
    return function(*tensors, **options)


_library = torch.library.Library("c10d", "IMPL")
with warnings.catch_warnings(action="ignore"):  # These replace kernels that need a back end.
    for name in "allreduce_", "allgather_", "broadcast_", "barrier":
        kernel = functools.partial(_on_host, getattr(torch.ops.c10d, name).default)
        _library.impl(name, kernel, "PrivateUse1", allow_override=True)
for name in "all_reduce", "all_gather":
    setattr(dist, name, functools.partial(_without_host_tensors, getattr(dist, name)))
