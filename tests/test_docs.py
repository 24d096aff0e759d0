"""The manual's examples run, and what it quotes is so."""

import re

import pytest

from backsweep.kernels import TRITON_UNITS
from tests.manual import INTEGRATIONS, PAGES, ROOT, run_page

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    if page.name not in INTEGRATIONS:
        run_page(page)
    prose = re.sub(r"`+[^`]*`+", "", page.read_text(encoding="utf-8"))
    for link in re.findall(r"]\((?!http)([^)#]+)", prose):
        assert (page.parent / link).exists()


def test_table_of_back_ends_is_the_one_in_use():
    text = (ROOT / "docs" / "backends.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| CUDA \| (.*?) \| vendor \| triton to hidden size (\d+)", text)
    listed = {
        f"torch.{n}": int(units) for names, units in rows for n in re.findall(r"\w+\d", names)
    }
    assert listed == {str(dtype): units for dtype, units in TRITON_UNITS.items()}
