"""Newer releases of torch have no `torch.jit.script` or `torch.jit.trace`."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="This torch has no TorchScript.")
