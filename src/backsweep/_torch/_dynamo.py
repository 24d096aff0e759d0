"""The checks, as calls that Dynamo runs and does not trace. Importing this imports Dynamo."""

import torch

from backsweep._torch._checks import check_shortcut, fault


@torch.compiler.assume_constant_result
def constant_fault(api: str) -> str:
    return fault(api)


@torch.compiler.assume_constant_result
def constant_has(*apis: str) -> bool:
    return check_shortcut(*apis)
