"""Ways to use a model, and random numbers, that leave no trace."""

import contextlib
import copy
import functools
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.overrides import TorchFunctionMode

from backsweep import _devices


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Give each module copies of its attributes for the block, and then the originals back.

    A copy of the model would not do: its closures would go on reading the original.
    """
    modules = [each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule)]
    originals, memo = list(map(vars, modules)), {id(each): each for each in modules}
    classes = list(map(type, modules))  # `convert` changes them
    for script in (each for module in modules for each in module.children()):
        if id(script) not in memo:
            memo[id(script)] = _copied_script(script)
    with _CopyWithoutGraph():
        copies = [{name: copied(v, memo) for name, v in each.items()} for each in originals]
    try:
        for module, attributes in zip(modules, copies, strict=True):
            object.__setattr__(module, "__dict__", attributes)
        yield
    finally:
        for module, cls, attributes in zip(modules, classes, originals, strict=True):
            object.__setattr__(module, "__class__", cls)
            object.__setattr__(module, "__dict__", attributes)


def copied(value: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, which shares what cannot be copied, such as a lock or an open file."""
    if type(value) in (dict, OrderedDict, set) and not value:  # Most are, and this is much quicker.
        return memo.setdefault(id(value), value.copy())
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        for unfinished in list(memo)[known:]:
            if not isinstance(memo[unfinished], Tensor) and unfinished != id(memo):
                del memo[unfinished]
    with contextlib.suppress(Exception):
        if isinstance(value, dict):
            return type(value)({key: copied(each, memo) for key, each in value.items()})
        if type(value) in (tuple, list):
            return type(value)(copied(each, memo) for each in value)
    return value


def _copied_script(script: nn.Module) -> nn.Module:
    """TorchScript's copies of parameters are not leaves."""
    twin = copy.deepcopy(script)
    for new, old in zip(twin.parameters(), script.parameters(), strict=True):
        new.detach_().requires_grad_(old.requires_grad)
    return twin


class _CopyWithoutGraph(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def forked_rngs() -> Iterator[None]:
    with _devices.fork_rng(_devices.cuda_devices()), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        yield


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002
    torch.default_generator.manual_seed(number)
    _devices.seed_cuda(number)


@contextlib.contextmanager
def _setting(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> Iterator[None]:
    """Give a global setting `value` for the block."""
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


default_dtype = functools.partial(_setting, torch.get_default_dtype, torch.set_default_dtype)
mha_fast_path = functools.partial(_setting, mha.get_fastpath_enabled, mha.set_fastpath_enabled)
