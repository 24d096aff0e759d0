"""Importing the libraries that backsweep does not depend on."""

import importlib
import importlib.util
from typing import Any


def import_optional(*names: str) -> list[Any]:
    """Return those of the modules `names` that are installed. At least one must be."""
    packages = [name.partition(".")[0] for name in names]
    found = [
        importlib.import_module(name)
        for name, package in zip(names, packages, strict=True)
        if importlib.util.find_spec(package)
    ]
    if not found:
        raise ModuleNotFoundError(
            f"This integration needs {packages[0]}, which is not installed. "
            f"Run `pip install {packages[0]}`.",
            name=packages[0],
        )
    return found
