"""DDP and FSDP2 on two ranks train as one process does, through a short last batch."""

import pytest

from tests.integrations.ranks import scenario


@pytest.mark.cpu_only
def test_every_scenario_passes_on_both_ranks(tmp_path, device):
    scenario.check("tests.integrations.ranks", tmp_path, device)
