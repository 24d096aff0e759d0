"""Public paths for the classes and functions that private modules define."""

import inspect
from collections.abc import Mapping
from typing import Any


def set_public_module(namespace: Mapping[str, Any], *others: str) -> None:
    """Make a package the `__module__` of what it exports, given its `globals()`.

    Pickles then name the public path, and outlive any move of the private one. The price is that
    `inspect.getsource` finds the source of such a class's methods, but not of the class.

    Args:
        others: names outside `__all__` that pickles hold.
    """
    for name in *namespace["__all__"], *others:
        value = namespace[name]
        is_definition = inspect.isclass(value) or inspect.isfunction(value)
        if is_definition and value.__module__.startswith("backsweep."):
            value.__module__ = namespace["__name__"]
