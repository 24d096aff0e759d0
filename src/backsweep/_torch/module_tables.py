"""Where a module keeps what `vars` does not show as its attributes."""

import operator
from typing import Any

from torch.nn.modules import module as torch_module

# Each takes `vars(module)`, and raises KeyError if torch has moved a table.
member_tables = operator.itemgetter("_parameters", "_buffers", "_modules")
forward_hook_tables = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")


def global_forward_hook_tables() -> tuple[dict[int, Any], ...]:
    """Return the hooks that every module runs, or raise KeyError."""
    names = vars(torch_module)
    return names["_global_forward_pre_hooks"], names["_global_forward_hooks"]
