"""What .gitignore files leave out."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mobula.policies.levels import Level, may_flow
from mobula.policies.patterns import Cursor, parse
from mobula.runtime.workspace.tree import Listing, Tree, join, open_file

_MAX_BYTES = 1 << 20


class Ignores(NamedTuple):
    """The rules in force in one folder. For each file, deepest first: its cursor, and which of its lines exclude."""

    rules: tuple[tuple[Cursor, list[bool]], ...] = ()

    def with_own(self, tree: Tree, rel: str, listing: Listing, level: Level) -> "Ignores":
        """Adds the folder's own .gitignore, unless that is above `level`: a result would reveal what it says."""
        if ".gitignore" not in listing.files or not may_flow(tree.labels.file(join(rel, ".gitignore")), level):
            return self
        text = ""
        with suppress(OSError), tree.folder(rel) as folder, open_file(folder, ".gitignore") as file:
            text = os.fsdecode(file.read(_MAX_BYTES)).removeprefix("\ufeff")
        lines = [re.sub(r"(?<![\\ ]) +$", "", line) for line in text.splitlines() if not line.startswith("#")]
        lines = [line for line in lines if line.strip("!/. ")]
        cursor = Cursor.start([parse(line.removeprefix("!")) for line in lines])
        return Ignores(((cursor, [not line.startswith("!") for line in lines]), *self.rules))

    def exclude(self, name: str, folder: bool = False) -> bool:
        for cursor, excluding in self.rules:
            if found := cursor.matching(name, folder):
                return excluding[found[-1]]
        return False

    def enter(self, name: str) -> "Ignores":
        return Ignores(tuple((cursor.enter(name), excluding) for cursor, excluding in self.rules))


def ignored_folders(tree: Tree) -> Iterator[str]:
    """The topmost ones. A folder whose own .gitignore excludes everything counts, as a virtual environment's does."""
    waiting = [("", Ignores())]
    for rel, outer in waiting:
        listing = tree.listing(rel)
        ignores = outer.with_own(tree, rel, listing, Level.RESTRICTED)
        if rel and ignores is not outer and ignores.rules[0][0].every_file and all(ignores.rules[0][1]):
            yield rel
            continue
        for name in listing.folders:
            if ignores.exclude(name, folder=True):
                yield join(rel, name)
            else:
                waiting.append((join(rel, name), ignores.enter(name)))
