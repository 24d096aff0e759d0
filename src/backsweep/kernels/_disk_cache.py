"""The one cache on disk, of the layers' CPU kernels and of compiled loops.

Processes share its folder without locks. A file appears whole, by a rename, and one that is damaged
or gone counts as never written. Installs and machines share it too, so a key must name all that its
code depends on: see `source_digest`.
"""

import contextlib
import functools
import hashlib
import os
import re
import sys
import uuid
import warnings
from pathlib import Path

import platformdirs

from backsweep._warnings import SlowPathWarning

_MEGABYTES = 256
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder may be the user's, so no other name is ever deleted. A killed writer leaves its draft.
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{32}\.draft)?")


def cache_folder() -> Path:
    chosen = os.environ.get("BACKSWEEP_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("backsweep", appauthor=False))


def source_digest(package: Path) -> str:
    """Return a digest of this release, and of the Python files under `package`."""
    digest = hashlib.sha256(sys.modules["backsweep"].__version__.encode())
    for source in sorted(package.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


class DiskCache:
    """Bytes by key. Past its size limit, the entries that were used least recently go."""

    def __init__(self) -> None:
        self.folder, self._limit = cache_folder(), _size_limit()

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] != _checksum(key, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def write(self, key: str, content: bytes) -> None:
        path = self._path(key)
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.draft")
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_bytes(_checksum(key, content) + content)
            # Another process has made room, or has the entry open, which Windows won't replace.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                draft.replace(path)
        except OSError as error:
            _warn_not_cached(f"{self.folder}: {error.strerror}")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        with contextlib.suppress(OSError):
            self._make_room()

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"

    def _make_room(self) -> None:
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if _OUR_NAMES.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self._limit:
                with contextlib.suppress(OSError):
                    Path(path).unlink()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _size_limit() -> float:
    text = os.environ.get("BACKSWEEP_CACHE_MB") or str(_MEGABYTES)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    raise ValueError(
        f"BACKSWEEP_CACHE_MB is {text!r}, but must be a number of megabytes, zero or above. "
        f"Unset it for {_MEGABYTES}."
    )


@functools.cache  # Numba resets the record that would make a warning appear only once.
def _warn_not_cached(reason: str) -> None:
    warnings.warn(
        f"backsweep cannot write its compiled kernels to disk ({reason}), so every process "
        "compiles them again. Set BACKSWEEP_CACHE_DIR to a writable folder.",
        SlowPathWarning,
        stacklevel=1,
    )
