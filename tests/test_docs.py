"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from backsweep.kernels import TRITON_UNITS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(example, page.name, "exec"), names)
    prose = re.sub(r"`+[^`]*`+", "", text)
    for link in re.findall(r"]\((?!http)([^)#]+)", prose):
        assert (page.parent / link).exists()


def test_table_of_back_ends_is_the_one_in_use():
    text = (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| CUDA \| (.*?) \| vendor \| triton to hidden size (\d+)", text)
    listed = {
        f"torch.{n}": int(units) for names, units in rows for n in re.findall(r"\w+\d", names)
    }
    assert listed == {str(dtype): units for dtype, units in TRITON_UNITS.items()}
