"""Two gloo ranks on loopback take the step that one process takes on the whole batch."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.descent.ranks import SCENARIOS


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_every_scenario_passes_on_both_ranks(tmp_path, device):
    command, root = [sys.executable, "-m", "tests.descent.ranks"], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, rank, tmp_path, str(device)], cwd=root) for rank in "01"]
    codes = [rank.wait() for rank in ranks]
    reports = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.glob("* [01]")}
    assert reports == {f"{name} {rank}": "passed" for name in SCENARIOS for rank in "01"}
    assert codes == [0, 0]
