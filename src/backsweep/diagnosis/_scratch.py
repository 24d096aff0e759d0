"""Ways to use a model, and random numbers, that leave no trace."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backsweep._torch_private import tree_map

_NARROW = torch.float32, torch.float16, torch.bfloat16


@contextlib.contextmanager
def scratch(model: nn.Module) -> Iterator[None]:
    """Give each module copies of its attributes for the block, and then the originals back.

    A copy of the model would not do: its closures would go on reading the original.
    """
    modules = [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
    originals, memo = list(map(vars, modules)), {id(each): each for each in modules}
    with _CopyWithoutGraph():
        copies = [{name: _copied(v, memo) for name, v in each.items()} for each in originals]
    try:
        for module, attributes in zip(modules, copies, strict=True):
            object.__setattr__(module, "__dict__", attributes)
        yield
    finally:
        for module, attributes in zip(modules, originals, strict=True):
            object.__setattr__(module, "__dict__", attributes)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, dict | set) and not value:  # Most are, and this is much quicker.
        return memo.setdefault(id(value), value.copy())
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # a lock, an open file or the like
        return value


class _CopyWithoutGraph(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def own_random_numbers() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(number)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class InFloat64(TorchFunctionMode):
    """Widens what a model makes, casts or captures in a narrower dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        self.reads_values |= name in ("tolist", "item", "__bool__")
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        keeps = int(_acts_on_the_very_tensor(name))
        widened, keywords = tree_map(_widened, (args[keeps:], kwargs or {}))
        return function(*args[:keeps], *widened, **keywords)


def _acts_on_the_very_tensor(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name.startswith(("__i", "__set", "__get__"))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value
