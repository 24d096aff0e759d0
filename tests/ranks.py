"""Scenarios that two gloo ranks run together, on loopback."""

import datetime
import gc
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
needs_gloo = pytest.mark.skipif(
    sys.platform == "win32" or not dist.is_available(), reason="needs gloo on a Unix loopback"
)


class Scenarios:
    def __init__(self):
        self.calls = {}

    def __call__(self, **variants):
        """Register a function, with the arguments of each variant. Its last is the device."""

        def register(function):
            for name, arguments in (variants or {"": ()}).items():
                self.calls[f"{function.__name__} {name}".strip()] = function, arguments
            return function

        return register

    def check(self, module, folder, device):
        """Start the ranks, each of which runs `module`, and assert that all passes on both."""
        command, root = [sys.executable, "-m", module], Path(__file__).parent.parent
        ranks = [subprocess.Popen([*command, rank, folder, str(device)], cwd=root) for rank in "01"]
        codes = [rank.wait() for rank in ranks]
        reports = {path.name: path.read_text(encoding="utf-8") for path in folder.glob("* [01]")}
        expected = {f"{name} {rank}": "passed" for name in self.calls for rank in "01"}
        assert (reports, codes) == (expected, [0, 0]), (reports, codes)

    def main(self):
        # If first imported later, it keeps the group alive, whose threads may abort the exit.
        from torch.distributed import nn  # noqa: F401

        if sys.argv[3].startswith("strict"):
            from tests.strict_device import collectives  # noqa: F401
        rank, folder, device = int(sys.argv[1]), Path(sys.argv[2]), torch.device(sys.argv[3])
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        torch.set_num_threads(1)
        store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
        for name, (function, arguments) in self.calls.items():
            report = folder / f"{name} {rank}"
            try:
                function(*arguments, device)
            except BaseException:
                report.write_text(traceback.format_exc(), encoding="utf-8")
                raise
            report.write_text("passed", encoding="utf-8")
        gc.collect()  # A DDP model holds the group too.
        dist.barrier()
        dist.destroy_process_group()
