"""Compiled code on disk is checked and bounded."""

import ctypes
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

from backsweep.kernels import DiskCache
from backsweep.kernels.cpu import _native

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BACKSWEEP_CACHE_DIR", str(tmp_path))


def compiles():
    """Run a small routine, and return whether that took a compilation."""

    def add(begin, end, context):
        numba.carray(context, 1, np.int64)[0] = begin + end

    total = ctypes.c_int64()
    _native.Routine(_native.compile_routine("add", add))(3, 4, ctypes.addressof(total))
    assert total.value == 7
    return not _native._routines[-1].cache_hits


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :]


CODE_SECTION = b"__text" if sys.platform == "darwin" else b".text"
DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: content[::-1],
    "first bit": lambda content: flipped(content, 0),
    "a bit of code": lambda content: flipped(content, content.index(CODE_SECTION) - 99),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_routine_is_compiled_again(damage, tmp_path):
    assert compiles()
    [path] = (path for path in tmp_path.rglob("*") if path.is_file())
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("backsweep.__version__", "0"),
        ("numba.__version__", "0"),
        ("backsweep.kernels.cpu._native.describe_cpu", lambda: ("another", "processor", "")),
        ("pathlib.Path.rglob", lambda *_: [Path(__file__)]),
    ],
    ids=["release", "numba", "processor", "source"],
)
def test_another_build_shares_the_folder_and_no_code(target, value, monkeypatch):
    monkeypatch.setattr(_native, "_fingerprint", _native._fingerprint.__wrapped__)
    assert compiles()
    with monkeypatch.context() as patch:
        patch.setattr(target, value)
        assert compiles()
    assert not compiles()


@pytest.fixture
def cache(monkeypatch):
    """Room for three entries of 300 kB."""
    monkeypatch.setenv("BACKSWEEP_CACHE_MB", "1")
    return DiskCache()


def entry(key):
    return key.encode() * 300_000


def test_least_recently_used_goes(cache):
    for age, key in zip((30, 20, 10), "abc", strict=True):
        cache.write(key, entry(key))
        os.utime(cache._path(key), (time.time() - age,) * 2)
    assert cache.read("a") == entry("a")
    cache.write("d", entry("d"))
    assert [cache.read(key) for key in "abcd"] == [entry("a"), None, entry("c"), entry("d")]


def test_only_our_files_go(cache, tmp_path):
    names = "notes.txt", "linux.kernel", f"{'a' * 64}.kernel.bak", f"{'b' * 64}.kernel/inside"
    theirs = [tmp_path / name for name in names]
    abandoned = tmp_path / f"{'c' * 64}.kernel.{'d' * 32}.draft"
    for path in *theirs, abandoned:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(2**20))
        os.utime(path, (0, 0))
    cache.write("a", entry("a"))
    assert cache.read("a") == entry("a")
    assert all(path.exists() for path in theirs)
    assert not abandoned.exists()


def test_file_under_another_name_is_not_taken(cache):
    cache.write("a", b"code")
    cache._path("a").rename(cache._path("b"))
    assert cache.read("b") is None


def test_entry_that_is_open_elsewhere_stays_without_a_warning(cache, tmp_path, monkeypatch):
    def as_on_windows(draft, path):
        raise PermissionError(13, "Access is denied")

    cache.write("a", b"code")
    monkeypatch.setattr(Path, "replace", as_on_windows)
    with warnings.catch_warnings(action="error"):
        cache.write("a", b"code")
    assert cache.read("a") == b"code"
    assert list(tmp_path.iterdir()) == [cache._path("a")]


def test_writers_at_once(cache, tmp_path):
    def use(key):
        cache.write(key, entry(key))
        return cache.read(key) in (None, entry(key))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, "abcdefg" * 10))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 2**20


@pytest.mark.parametrize("text", ["1GB", "-1", "nan"])
def test_bad_limit(text, monkeypatch):
    monkeypatch.setenv("BACKSWEEP_CACHE_MB", text)
    with pytest.raises(ValueError, match="number of megabytes"):
        DiskCache()
