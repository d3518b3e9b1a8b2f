"""A checkout's copy on a node that shares no file system with the run, and the changes that travel back."""

import os
import re
import stat
import tempfile
import threading
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from pathspec import GitIgnoreSpec

from mobula.policies.errors import MobulaError
from mobula.runtime.workspace.folder import Folder, Manifest, Stamps, differing, is_plain, parents

_Entry = tuple[bytes, int, bytes]  # path, mode and content; mode 0 removes the file


def pack(folder: Path) -> bytes:
    source = Folder(folder)
    files = source.versions(source.walk())
    return _encode(source, files, files)


def apply(folder: Path, changes: bytes) -> None:
    """Make the changes from `Mirror.changes`. Doing so twice is harmless."""
    if not changes:
        return
    target = Folder(folder)
    try:
        entries = msgspec.msgpack.decode(zlib.decompress(changes), type=list[_Entry])
        files = [(os.fsdecode(path), mode, data) for path, mode, data in entries]
        if strays := [path for path, _, _ in files if not is_plain(path)]:
            raise PermissionError(f"{strays[0]!r} is outside the folder or inside .git")
        for path in target.versions(path for path, mode, _ in files if not mode):
            target.remove(path)
        for path, mode, data in files:
            if mode:
                target.write(path, mode, data)
    except (OSError, zlib.error, msgspec.DecodeError) as error:
        raise MobulaError(f"Could not copy a checkout's files to {folder}: {error}") from error


class Mirror:
    """An archive from `pack`, unpacked in a temporary folder that only this user can enter."""

    def __init__(self, archive: bytes) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="mobula-", ignore_cleanup_errors=True)
        self.path = Path(self._home.name).resolve() / "checkout"  # one level down, as a shell may change its mode
        self.path.mkdir()
        apply(self.path, archive)
        self._folder, self._lock = Folder(self.path), threading.Lock()
        self._stamps: Stamps = {}
        self._files = self._folder.versions(self._folder.walk(), self._stamps)

    def changes(self) -> bytes:
        """What changed since the last call, or nothing. A new file that `.gitignore` names stays here."""
        with self._lock:
            files = self._folder.versions({*self._files, *self._unignored()}, self._stamps)
            changed = differing(self._files, files)
            encoded = _encode(self._folder, changed, files) if changed else b""
            self._files = files
            return encoded

    def close(self) -> None:
        self._home.cleanup()

    def _unignored(self) -> Iterable[str]:
        @cache
        def rules(prefix: str) -> GitIgnoreSpec | None:
            path = f"{prefix}.gitignore"
            if not (version := self._folder.versions([path]).get(path)) or version.link or version.opaque:
                return None
            lines = os.fsdecode(self._folder.read(path, stat.S_IFREG)).removeprefix("\ufeff").splitlines()
            return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))

        def skip(path: str) -> bool:
            bare = path.rstrip("/")
            if path in self._files:
                return False
            if not is_plain(bare) or f"/{path}".endswith("/__pycache__/"):
                return True
            for prefix in [*(f"{above}/" for above in parents(bare)), ""]:  # the nearest file with a match decides
                if (spec := rules(prefix)) and (ignored := spec.check_file(path[len(prefix) :]).include) is not None:
                    return ignored
            return False

        return self._folder.walk(skip=skip)


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed line, where pathspec would refuse the whole file."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _encode(folder: Folder, paths: Iterable[str], files: Manifest) -> bytes:
    modes = {path: files[path].mode if path in files else 0 for path in paths}
    entries = [(os.fsencode(path), mode, folder.read(path, mode) if mode else b"") for path, mode in modes.items()]
    return zlib.compress(msgspec.msgpack.encode(entries), 1)
