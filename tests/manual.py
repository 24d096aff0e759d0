"""The manual's pages, and a way to run their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# These need other libraries, and run in tests/integrations.
INTEGRATIONS = "avalanche.md", "export.md", "integrations.md"


def examples_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run_page(page):
    """Run a page's examples in order, and return the names that they define."""
    page, names = ROOT / "docs" / page, {"__name__": "example"}
    for example in examples_in(page.read_text(encoding="utf-8")):
        exec(compile(example, page.name, "exec"), names)
    return names
