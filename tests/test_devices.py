"""`_devices.py`, and that it alone tests for CUDA, so that the strict device takes every branch."""

import ast
from pathlib import Path

import pytest
import torch

import backsweep as bs
from backsweep import _devices

SOURCE = Path(bs.__file__).parent


def asks_for_cuda(node):
    if isinstance(node, ast.Attribute):  # x.is_cuda, x.cuda(), torch.cuda, torch.backends.cuda
        is_ours = isinstance(node.value, ast.Name) and node.value.id == "_devices"
        return node.attr in ("cuda", "is_cuda") and not is_ours
    if isinstance(node, ast.Compare):
        return any(ast.unparse(each).endswith("CUDA") for each in (node.left, *node.comparators))
    if isinstance(node, ast.Import | ast.ImportFrom):
        names = getattr(node, "module", None) or "", *(each.name for each in node.names)
        return any("cuda" in name.split(".") for name in names)
    return isinstance(node, ast.Constant) and str(node.value).partition(":")[0] == "cuda"


def lines_that_test_for_cuda(text):
    return sorted({node.lineno for node in ast.walk(ast.parse(text)) if asks_for_cuda(node)})


@pytest.mark.cpu_only
def test_no_other_module_tests_for_cuda():
    found = {
        path.relative_to(SOURCE).as_posix(): lines
        for path in SOURCE.rglob("*.py")
        if (lines := lines_that_test_for_cuda(path.read_bytes()))
    }
    assert found.pop("_devices.py")
    assert found == {}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "line",
    ["x.is_cuda", "d.type == 'cuda'", "d.type == CUDA", "torch.cuda.f()", "from torch import cuda"],
)
def test_each_way_of_asking_is_seen(line):
    assert lines_that_test_for_cuda(line) == [1]


def test_kind_of_each_device(device):
    is_gpu = device.type != "cpu"
    assert _devices.is_cuda(device) == (device in _devices.cuda_devices()) == is_gpu
    assert _devices.kind(device) == ("cuda" if is_gpu else "cpu")
    assert (_devices.cudnn_version(device) is not None) == is_gpu
    assert not _devices.is_capturing(device)


def test_random_state_is_restored_after_an_error(device):
    def draw():
        return torch.rand(2).tolist(), torch.rand(2, device=device).tolist()

    with pytest.raises(KeyError) as caught, _devices.fork_rng([device, torch.device("meta")]):
        raise KeyError(draw())
    assert caught.value.args == (draw(),)
