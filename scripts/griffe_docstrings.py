"""A Griffe extension that has the built reference read docstrings as `help` and doctest do."""

import re

import griffe


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Only under the plural does Griffe render `>>>` as code, and not as quotations."""
        if obj.docstring:
            obj.docstring.value = re.sub("^Example:$", "Examples:", obj.docstring.value, flags=re.M)

    def on_class(self, *, cls, **_):
        """Give a method that has no docstring that of the method which it overrides."""
        for name, member in cls.members.items():
            if not member.is_alias and member.is_function and name != "__init__":
                overridden = (base.members[name] for base in cls.mro() if name in base.members)
                docstrings = (each.docstring for each in (member, *overridden))
                member.docstring = next(filter(None, docstrings), None)
