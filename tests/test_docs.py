"""The manual's examples run, and what it quotes is so."""

import ast
import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.manual import INTEGRATIONS, PAGES, ROOT, examples_in, run_page

FOR_THE_CPU = "README.md", "cells.md", "compile.md"
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page.name not in (*INTEGRATIONS, *FOR_THE_CPU) and examples_in(page.read_text("utf-8"))
]


@pytest.mark.cpu_only
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    if page.name not in INTEGRATIONS:
        run_page(page)
    prose = re.sub(r"`+[^`]*`+", "", page.read_text(encoding="utf-8"))
    for link in re.findall(r"]\((?!http)([^)#]+)", prose):
        assert (page.parent / link).exists()


@pytest.mark.accelerator_only
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_with_the_accelerator_as_the_default_device(page, device):
    with device:
        run_page(page)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_commands_that_check_a_model(tmp_path):
    text = (ROOT / "docs" / "check.md").read_text(encoding="utf-8")
    (tmp_path / "model.py").write_text("\n".join(examples_in(text)), encoding="utf-8")
    command = shlex.split(re.findall(r"^backsweep check .*", text, re.MULTILINE)[-1])
    output = subprocess.check_output([sys.executable, "-m", *command], cwd=tmp_path)
    assert json.loads(output)["ok"]


@pytest.mark.cpu_only
def test_quoted_messages_are_in_the_source():
    text = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8").split("## From backsweep")[1]
    trees = (ast.parse(path.read_bytes()) for path in ROOT.glob("src/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(str(node.value) for node in nodes)
    cells = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE)
    assert len(cells) > 10
    assert [each for each in re.findall("`(.*?)`", " ".join(cells)) if each not in strings] == []


@pytest.mark.cpu_only
def test_files_that_the_architecture_names_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    files = [path.as_posix() for top in ("src", "tests") for path in (ROOT / top).rglob("*.py")]
    names = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert len(names) > 30
    assert [name for name in names if not any(f"/{name}" in file for file in files)] == []
