"""The manual's pages and the reference's docstrings, and ways to run their examples."""

import doctest
import inspect
import re
import sys
from pathlib import Path

import torch

import backsweep as bs

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# These need other libraries, and run in tests/integrations.
INTEGRATIONS = "avalanche.md", "curvature.md", "export.md", "integrations.md"


def examples_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run_page(page):
    """Run a page's examples in order, and return the names that they define."""
    page, names = ROOT / "docs" / page, {"__name__": "example"}
    for example in examples_in(page.read_text(encoding="utf-8")):
        exec(compile(example, page.name, "exec"), names)
    return names


def run_docstring(value, **names):
    """Assert that the examples of `value` give their output. Return how many there are."""
    names |= {"__name__": "example", "torch": torch, "nn": torch.nn, "bs": bs}
    names["F"] = torch.nn.functional
    test = doctest.DocTestParser().get_doctest(value.__doc__ or "", names, repr(value), None, 0)
    flags, report = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, []
    result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=report.append)
    assert not result.failed, "".join(report)
    return result.attempted


def assert_describes_its_arguments(value):
    """Each must be under `Args:`, or under `Attributes:` for a record, and no others may be."""
    text, parameters = inspect.getdoc(value), inspect.signature(value).parameters
    assert text, f"{value} has no docstring"

    def entries(heading):
        section = re.search(rf"^{heading}:\n((?: .*\n?|\n)*)", text, re.MULTILINE)
        return set(re.findall(r"^    \**(\w+)(?: \(.*\))?:", section[1], re.M) if section else ())

    assert not parameters.keys() - {"self"} - entries("Args") - entries("Attributes"), value
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        assert not entries("Args") - parameters.keys(), value


def assert_has_no_any(value):
    assert not re.search(r"\bAny\b", str(inspect.signature(value))), value


def assert_integration_is_documented(value):
    """Its examples may use the other exports of its module. Its methods are the host's hooks."""
    module = sys.modules[value.__module__]
    assert run_docstring(value, **{name: getattr(module, name) for name in module.__all__})
    assert_describes_its_arguments(value)
    assert_has_no_any(value)
