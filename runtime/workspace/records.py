"""Small files of state, and their locks. Each is replaced whole, so that a kill leaves the old one or the new one."""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from mobula.policies.errors import MobulaError

T = TypeVar("T")


def load(path: Path, kind: type[T]) -> T | None:
    return msgspec.convert(json.loads(path.read_bytes()), kind) if path.exists() else None


def save(path: Path, value: object) -> None:
    """The standard library's JSON, unlike msgspec's, keeps file names that are not UTF-8."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(json.dumps(msgspec.to_builtins(value)))
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other threads and processes out, and give a failure of the file system a message for the user."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise MobulaError(f"Could not read or write files: {error}. Check permissions and free space.") from error
