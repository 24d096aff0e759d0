"""The reference: each public name has an example that runs, and describes all its arguments."""

import doctest
import enum
import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs

pytestmark = pytest.mark.cpu_only

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (bs, bs.nn, bs.descent, bs.continual, bs.ode)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
each_name = pytest.mark.parametrize("name", PUBLIC)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("backsweep")


def methods_of(value):
    """Return the public methods that we wrote, but for those that only override torch's."""
    members = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
    return [
        method
        for name, method in members
        if is_ours(method)
        and (name in ("forward", "__call__") or not name.startswith("_"))
        and (name == "forward" or not hasattr(nn.RNNBase, name) or name.endswith("state_dict"))
        and not (issubclass(value, nn.Module) and name.endswith("state_dict"))
    ]


def has_signature(value):
    return not (inspect.isclass(value) and issubclass(value, BaseException | enum.Enum))


@each_name
def test_examples_give_their_output(name):
    value = PUBLIC[name]
    assert ">>>" in value.__doc__
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for each in value, *methods_of(value):
        names = {"torch": torch, "nn": nn, "F": F, "bs": bs}
        test = doctest.DocTestParser().get_doctest(each.__doc__ or "", names, name, None, 0)
        report = []
        assert not runner.run(test, out=report.append).failed, "".join(report)


@each_name
def test_every_argument_is_described(name):
    value = PUBLIC[name]
    for each in filter(has_signature, [value, *methods_of(value)]):
        text = inspect.getdoc(each)
        assert text, each
        for argument in inspect.signature(each).parameters.keys() - {"self"}:
            assert re.search(rf"^\s+\**{argument}( \(.*\))?:", text, re.MULTILINE), (each, argument)


@each_name
def test_no_signature_has_any(name):
    for each in filter(has_signature, [PUBLIC[name], *methods_of(PUBLIC[name])]):
        assert not re.search(r"\bAny\b", str(inspect.signature(each))), each


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(PUBLIC[name])])
def test_class_has_a_public_module(name):
    assert f"{PUBLIC[name].__module__}.{PUBLIC[name].__name__}" == name
