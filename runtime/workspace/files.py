"""A run's workspace: its labels, and the paths that no tool may write or see."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from mobula.policies.errors import InputError
from mobula.policies.levels import Level, may_flow
from mobula.policies.paths import PathLabels
from mobula.policies.patterns import Cursor, alternatives, parse
from mobula.policies.text import encodable
from mobula.runtime.spec import Policy
from mobula.runtime.workspace import host
from mobula.runtime.workspace.tree import Tree, inside, join

DRAFT_PREFIX = ".mobula-draft-"  # a file being written, whose name does not give it its label yet


class Workspace:
    """`protected` paths are never written, and `hidden` ones never seen. Both are absolute.

    Every `.git` is both. The Python environment that runs mobula is protected, since actors import from it.
    """

    def __init__(self, root: str, policy: Policy, protected: Sequence[str] = (), hidden: Sequence[str] = ()) -> None:
        self.root, self.policy = os.path.realpath(root), policy
        self.spellings = (self.root, os.path.abspath(root))
        self.labels = PathLabels(policy.paths)
        self.hidden = [os.path.realpath(path) for path in (*hidden, host.scratch_root())]
        self.protected = self._within(protected) | (self._within([sys.prefix]) - {""})
        self._protected = _covering(self.protected)
        self._hidden = _covering(self._within(self.hidden) - {""})
        self.tree = lru_cache(maxsize=64)(self._tree)

    def is_protected(self, rel: str) -> bool:
        return bool(self._protected.match(rel))

    def is_hidden(self, rel: str) -> bool:
        return bool(_ALWAYS_HIDDEN.search(rel) or self._hidden.match(rel))

    def matches(self, pattern: str, ceiling: Level) -> list[tuple[str, Level]]:
        """The files and folders that a glob names, each with the level of its name and, for a file, of its content.

        Names above the ceiling are left out. As in a shell, so are names with a leading dot unless the glob has one.
        """
        relative = self.relative(pattern) if os.path.isabs(pattern) else pattern
        if relative is None or ".." in relative.split("/"):
            raise InputError(f"{pattern!r} is outside the workspace. Write it from there, as in 'packages/*'.")
        try:
            globs = [parse(choice, True) for choice in alternatives(relative)]
        except ValueError as error:
            raise InputError(str(error)) from None
        dotted = [part for glob in globs for part in glob.parts if part.head.startswith(".")]
        found, waiting = [], [("", Cursor.start(globs))]
        for folder, cursor in waiting:
            for name, is_folder in self._entries(folder):
                if name.startswith(".") and not any(part.matches(name) for part in dotted):
                    continue
                rel = join(folder, name)
                if is_folder and (below := cursor.enter(name)).ahead:
                    waiting.append((rel, below))
                if cursor.matching(name, is_folder) and may_flow(level := self.labels.name(rel, is_folder), ceiling):
                    if encodable(rel) != rel:
                        raise InputError(f"The name {encodable(rel)!r} is not UTF-8. Rename it, or narrow the pattern.")
                    found.append((rel, level if is_folder else max(level, self.labels.file(rel))))
        return sorted(found)

    def hidden_tracked(self) -> list[str]:
        """The files in git that only the default patterns for secrets hide."""
        try:
            tracked = os.fsdecode(host.git(self.root, "ls-files", "-z")).split("\0")[:-1]
        except (OSError, subprocess.CalledProcessError):
            return []
        return [encodable(rel) for rel in tracked if self.labels.is_secret(rel)]

    def relative(self, absolute: str) -> str | None:
        """An absolute path as seen from the workspace, going by its spelling alone."""
        return next((rel for root in self.spellings if (rel := inside(absolute, root)) is not None), None)

    def _tree(self, checkout: str | None) -> Tree:
        return Tree(os.path.realpath(checkout) if checkout else self.root, self.labels, self.is_hidden)

    def _entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        listing = self.tree(None).listing(folder)
        yield from ((name, True) for name in listing.folders)
        yield from ((name, False) for name in (*listing.files, *listing.links))

    def _within(self, paths: Iterable[str]) -> set[str]:
        """Of a path that is a link, both the link and its target count."""
        spellings = (spell(path) for path in paths for spell in (os.path.abspath, os.path.realpath))
        return {rel for path in spellings if (rel := self.relative(path)) is not None}


_ALWAYS_HIDDEN = re.compile(rf"(?:^|/)(?:\.git(?:/|\Z)|\.mobula-partial|{re.escape(DRAFT_PREFIX)})", re.IGNORECASE)


def _covering(paths: set[str]) -> re.Pattern[str]:
    choices = (rf"{re.escape(path)}(?:/|\Z)" if path else "" for path in paths)
    return re.compile("|".join(choices) if paths else "(?!)", re.IGNORECASE)
