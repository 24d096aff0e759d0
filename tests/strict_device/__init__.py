"""A device in host memory that backsweep drives as CUDA, and that counts what a GPU pays for.

It has CUDA's rules on mixing devices and generators, an autograd thread of its own, and stand-ins
for cuDNN, which round to TF32 by default, and for Triton's sweeps. It has no streams, graphs or
sparse tensors.

    with counted() as counts:
        layer(x)
    assert counts.launches <= 20 and not counts.waits

Importing `DEVICE` builds the device and makes it the process's accelerator, for good. So tests
take the `device` fixture instead, and those that count are marked `strict_only`.
"""

from tests.strict_device._counts import counted

__all__ = ["DEVICE", "counted"]


def __getattr__(name):
    if name != "DEVICE":
        raise AttributeError(name)
    from tests.strict_device._device import DEVICE

    return DEVICE
