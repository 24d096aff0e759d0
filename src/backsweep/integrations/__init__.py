"""Adapters for other libraries, in the modules `avalanche`, `lightning` and `opacus`.

None is imported here, since each needs the library that it is named after.
"""

__all__: list[str] = []
