"""`backsweep check`."""

import contextlib
import importlib
import inspect
import json
import os
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from rich.console import Console
from torch import nn

from backsweep.diagnosis import Report, check

_FAILED, _UNUSABLE = 1, 2
_NOT_USERS = "site-packages", "importlib"


class _Unusable(Exception):
    pass


def run_check(console: Console, target: str, as_json: bool) -> int:
    """Print the report on the model that `target` makes, and return the exit code."""
    try:
        with _output_to_stderr():
            report = _report_on(target)
    except _Unusable as error:
        print(f"backsweep check: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"ok": False, "error": str(error)}))
        return _UNUSABLE
    if as_json:
        print(report.to_json())
    else:
        console.print(report)
    return 0 if report.ok else _FAILED


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """What the model or its libraries print would spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _report_on(target: str) -> Report:
    source, _, name = target.rpartition(":")
    if not (source and name.isidentifier()):
        raise _Unusable(f"expected file.py:factory or module:factory, but got {target!r}.")
    factory = getattr(_load(source), name, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise _Unusable(f"{source} has no function {name}. It must return (model, inputs).")
    with _users_code(f"{name}()"):
        made = factory()
    if not (isinstance(made, tuple | list) and len(made) > 1 and isinstance(made[0], nn.Module)):
        found = ", ".join(type(each).__name__ for each in made) if type(made) is tuple else None
        raise _Unusable(
            f"{name}() must return (model, inputs), with a torch.nn.Module first, but returned "
            f"{type(made).__name__ if found is None else f'({found})'}."
        )
    inputs, keywords = _arguments(*made)
    try:
        return check(made[0], *inputs, **keywords)
    except ValueError as error:
        raise _Unusable(error) from None
    except SystemExit:
        raise _Unusable("the model called sys.exit.") from None


def _arguments(model: nn.Module, *given: Any) -> tuple[Any, dict[str, Any]]:
    if len(given) == 1 and type(given[0]) in (tuple, list):
        return given[0], {}
    if isinstance(given[-1], dict):
        positional, keywords = _arguments(model, *given[:-1])[0] if given[1:] else (), given[-1]
        with contextlib.suppress(TypeError, ValueError):  # Then the model takes the dict itself.
            inspect.signature(model.forward).bind(*positional, **keywords)
            return positional, keywords
    return given, {}


def _load(source: str) -> ModuleType:
    """Import as `python file.py` or `python -m module` would, but not as `__main__`."""
    path, sys.argv = Path(source).expanduser(), [source]
    if path.suffix.lower() != ".py" and all(part.isidentifier() for part in source.split(".")):
        sys.path.insert(0, str(Path.cwd()))
        with _users_code(f"importing {source}"):
            return importlib.import_module(source)
    if not path.is_file():
        raise _Unusable(f"there is no file {source}.")
    folder, name = path.resolve().parent, "_checked"
    sys.path[:0] = str(folder), str(Path.cwd())
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():  # for relative imports
        folder, name = folder.parent, f"{folder.name}.{name}"
    sys.path.append(str(folder))
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    with _users_code(f"importing {source}"):
        loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(action: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]
        own = [each for each in frames if not any(map(each.filename.__contains__, _NOT_USERS))]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise _Unusable(f"{action} raised {type(error).__name__}{place}: {error}") from None
