"""The reference: each public name has an example that runs, and describes all its arguments."""

import dataclasses
import enum
import inspect
import pickle
import typing

import pytest
from torch import nn

import backsweep as bs
from tests.manual import assert_describes_its_arguments, assert_has_no_any, run_docstring

pytestmark = pytest.mark.cpu_only

# Modules and type aliases are exported too, and have no docstring of their own to test.
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (bs, bs.nn, bs.descent, bs.continual, bs.ode)
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(inspect.unwrap(value))
}
each_name = pytest.mark.parametrize("name", PUBLIC)


def members_of(value):
    """Return the public methods and properties that we wrote, but for overrides of a Module's."""
    if not inspect.isclass(value):
        return []
    torchs = set(dir(nn.RNNBase)) - {"forward"} if issubclass(value, nn.Module) else set()
    return [
        function
        for name, member in inspect.getmembers(value)
        if (name == "__call__" or not name.startswith("_")) and name not in torchs
        if inspect.isroutine(function := getattr(member, "fget", member))
        if (getattr(function, "__module__", None) or "").startswith("backsweep")
    ]


def callables_of(value):
    """Nobody calls an exception's or an enum's constructor."""
    is_called = not (inspect.isclass(value) and issubclass(value, BaseException | enum.Enum))
    return [value] * is_called + members_of(value)


@each_name
def test_examples_give_their_output(name):
    assert run_docstring(PUBLIC[name]), "It has no example."
    for member in members_of(PUBLIC[name]):
        run_docstring(member)


@each_name
def test_every_argument_is_described(name):
    for each in callables_of(PUBLIC[name]):
        assert_describes_its_arguments(each)


@each_name
def test_no_signature_has_any(name):
    for each in callables_of(PUBLIC[name]):
        assert_has_no_any(each)


@each_name
def test_module_is_public_and_introspection_still_works(name):
    value = PUBLIC[name]
    assert f"{value.__module__}.{value.__name__}" == name
    assert pickle.loads(pickle.dumps(value)) is value
    if inspect.isfunction(value):
        assert f"def {value.__name__}(" in inspect.getsource(value)
    if dataclasses.is_dataclass(value):  # Annotations in quotes are looked up in `__module__`.
        assert typing.get_type_hints(value).keys() >= {f.name for f in dataclasses.fields(value)}


@pytest.mark.parametrize(
    "path",
    [
        "descent._weighting.Mean",
        "descent._upgrad.DualProj",
        "descent._imtl.IMTLG",
        "descent._pcgrad.PCGrad",
        "diagnosis._report.Report",
        "diagnosis._report.Result",
        "kernels._selection.backend",
        "nn._conversion.convert",
        "nn._streams.reset",
        "ode._callbacks.ContinuousCallback",
        "ode._solvers.Kvaerno5",
    ],
)
def test_private_paths_in_stored_pickles_still_load(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"cbacksweep.{module}\n{name}\n.".encode()) in PUBLIC.values()
