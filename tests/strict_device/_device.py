"""Importing this registers the device with torch and with backsweep."""

import atexit
import contextlib
import importlib.util
import os
import time
import types

import torch
import torch.backends.cudnn.rnn

from backsweep import _devices
from tests import cudnn
from tests.strict_device import (
    _autocast,  # noqa: F401
    driver,
)
from tests.strict_device._build import load
from tests.strict_device._kernels import SWEEPS

_H100 = types.SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)

_module = types.ModuleType("torch.strict")
vars(_module).update(
    _initialized=True,
    _lazy_init=lambda: None,
    _is_in_bad_fork=lambda: False,
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda device: contextlib.nullcontext(),
    synchronize=lambda device=None: torch.accelerator.synchronize(),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_device_name=lambda device=None: "strict device",
    get_device_capability=lambda device=None: (9, 0),
    get_device_properties=lambda device=None: _H100,
    current_stream=lambda device=None: types.SimpleNamespace(cuda_stream=driver.STREAM),
    # It draws from the CPU's default generator.
    default_generators=(torch.default_generator,),
    manual_seed=lambda seed: None,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)
load()
torch.utils.rename_privateuse1_backend("strict")
torch._register_device_module("strict", _module)
torch.backends.cudnn.rnn.get_cudnn_mode = cudnn.MODES.index  # A CPU build of torch lacks it.
_devices.emulate_cuda(
    "strict", _devices.Emulation(91900, SWEEPS, driver.DRIVER, driver.machine_code)
)

# The autograd thread frees a pass after it has returned, and aborts if Python is gone by then.
atexit.register(time.sleep, 0.2)

if importlib.util.find_spec("triton") and os.environ.setdefault("TRITON_INTERPRET", "1") == "1":
    from tests.strict_device import _triton  # noqa: F401

DEVICE = torch.device("strict", 0)
