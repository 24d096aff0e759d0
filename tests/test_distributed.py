"""Two ranks get what one process gets on all the data."""

import importlib

import pytest

from tests.ranks import needs_gloo


@pytest.mark.slow
@needs_gloo
@pytest.mark.parametrize("module", ["tests.descent.ranks", "tests.continual.ranks"])
def test_every_scenario_passes_on_both_ranks(module, tmp_path, device):
    importlib.import_module(module).scenario.check(module, tmp_path, device)
