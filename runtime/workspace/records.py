"""Small files of state that are replaced whole, so that a kill leaves the old one or the new one."""

import json
import os
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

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
