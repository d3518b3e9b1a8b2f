"""The levels of files and of their names, and which files a todo owns.

Paths are relative to the workspace and normalised, with `/` between names. The workspace itself is "".
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

from mobula.policies.errors import InputError
from mobula.policies.levels import Level, lowest, may_flow
from mobula.policies.patterns import ANY_DEPTH, Cursor, Glob, Part, parse

DEFAULT = Level.INTERNAL

# These match files alone, so a virtual environment named `.env` is no secret.
SECRETS = (
    *(".env", ".env.*", "*.env", ".envrc"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore"),
    *("credentials", "credentials.json", "credentials.toml", "credentials.yaml", "credentials.yml", ".git-credentials"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "client_secret*.json", "service[-_]account*.json"),
    *(".netrc", ".npmrc", ".pypirc", ".pgpass", ".htpasswd", "*.tfstate", "*.tfstate.backup"),
    *("**/.ssh/**", "**/.gnupg/**", "**/.aws/**", "**/.kube/config", "**/.docker/config.json"),
)
NOT_SECRETS = (
    *("*.example", "*.sample", "*.template", "*.dist", "example.env", "sample.env", "template.env"),
    *("*.pub", "cacert.pem"),
)

_MISTAKES = {
    r"^$": "A pattern cannot be empty. Write '**' for every file.",
    r"^!": "A pattern cannot be negated. Drop the '!' and give it the level that you want: the last match wins.",
    r"^~/|(^|/)\.\.(/|$)": "A pattern names files inside the workspace. Write it from there, as in 'hr/**'.",
    r"\\(\w|$)": "Separate folders with '/'. A backslash only escapes a special character.",
    r"\[[^\]]*$": "This '[' is never closed. Close it, or write '\\[' for the character itself.",
    r"\{.*,.*\}": "Braces are not expanded. Write one pattern for each choice.",
}


class _Folder(NamedTuple):
    exact: Cursor
    folded: Cursor
    secrets: Cursor
    last_exact: int  # the last rule that covers the whole folder, or -1
    any_case: frozenset[int]  # the rules that cover it in some letter case
    level: Level
    name: Level


class PathLabels:
    """A policy's `paths`. The last match wins, and one in another letter case can only raise a level.

    A secret stays RESTRICTED until a pattern names it, as `tests/key.pem` or `*.pem` does and `tests/**` does not.
    """

    def __init__(self, paths: Mapping[str, Level]) -> None:
        patterns = [_checked(pattern) for pattern in paths]
        self._levels = [Level(level) for level in paths.values()]
        self._globs = [parse(pattern) for pattern in patterns]
        self._spelled = {path for glob in self._globs for path in _spelled_paths(glob)}
        self._secrets = Cursor.start([parse(pattern) for pattern in (*SECRETS, *NOT_SECRETS)])
        self._overrides = {index for index, glob in enumerate(self._globs) if self._names_a_secret(glob.parts[-1])}
        folded = Cursor.start([parse(_fold(pattern)) for pattern in patterns])
        self._folders = {"": self._settle(Cursor.start(self._globs), folded, self._secrets, [], [])}

    def file(self, rel: str) -> Level:
        """The level of a file's content."""
        return Level.RESTRICTED if self.is_secret(rel) else self._by_policy(rel)

    def folder(self, rel: str) -> Level:
        """The level of the names in a folder. That of "" is the workspace's default."""
        return self._folder(rel).level

    def name(self, rel: str, folder: bool = False) -> Level:
        """The level of the fact that this path exists: that of the folders on the way, unless the policy spells it."""
        if folder:
            return self._folder(rel).name
        parent = self._folder(rel.rpartition("/")[0])
        return min(parent.level, self.file(rel)) if rel in self._spelled else max(parent.name, parent.level)

    def is_secret(self, rel: str) -> bool:
        """Whether a default pattern for secrets decides this file's level."""
        parent, _, name = rel.rpartition("/")
        folder = self._folder(parent)
        found = folder.secrets.matching(_fold(name))
        return bool(found) and found[-1] < len(SECRETS) and self._overrides.isdisjoint(folder.exact.matching(name))

    def working_level(self, taint: Level, ceiling: Level) -> Level:
        """The level up to which a tool that cannot tell what it read sees files, and at which it reports."""
        return lowest(ceiling, max(taint, self.folder("")))

    def may_name(self, rel: str, taint: Level) -> bool:
        """Whether a session may bring the last name of this path into being."""
        parent, _, name = rel.rpartition("/")
        folder = self._folder(parent)
        return may_flow(taint, folder.level) or any(p.literal and p.head == name for _, _, p in folder.exact.ahead)

    def ways_down(self, rel: str, level: Level) -> set[str] | None:
        """The names in a folder at or under which a file could be labelled below `level`. None stands for any name."""
        folder = self._folder(rel)
        decided = max([folder.last_exact, *folder.exact.every_file])
        parts = [p for i, _, p in folder.exact.ahead if i > decided and not may_flow(level, self._levels[i])]
        return {part.head for part in parts} if all(part.literal for part in parts) else None

    def _by_policy(self, rel: str) -> Level:
        parent, _, name = rel.rpartition("/")
        folder = self._folder(parent)
        exact, folded = folder.exact.matching(name), folder.folded.matching(_fold(name))
        if not exact and not folded:
            return folder.level
        return self._decide([folder.last_exact, *exact], [*folder.any_case, *folded])

    def _decide(self, exact: list[int], folded: list[int]) -> Level:
        last = max(exact)
        return max([self._levels[last] if last >= 0 else DEFAULT, *(self._levels[i] for i in folded if i > last)])

    def _folder(self, rel: str) -> _Folder:
        if known := self._folders.get(rel):
            return known
        folder = self._folders[""]
        for path in accumulate(rel.split("/"), "{}/{}".format):
            folder = self._folders.get(path) or self._folders.setdefault(path, self._child(folder, path))
        return folder

    def _child(self, parent: _Folder, rel: str) -> _Folder:
        name = rel.rpartition("/")[2]
        folded = _fold(name)
        child = self._settle(
            parent.exact.enter(name),
            parent.folded.enter(folded),
            parent.secrets.enter(folded),
            [parent.last_exact, *parent.exact.matching(name, folder=True)],
            [*parent.any_case, *parent.folded.matching(folded, folder=True)],
        )
        spelled = rel in self._spelled
        return child._replace(name=min(parent.level, child.level) if spelled else max(parent.name, parent.level))

    def _settle(self, exact: Cursor, folded: Cursor, secrets: Cursor, rules: list[int], any_case: list[int]) -> _Folder:
        last = max(rules, default=-1)
        level = self._decide([last, *exact.every_file], [*any_case, *folded.every_file])
        return _Folder(exact, folded, secrets, last, frozenset(any_case), level, Level.PUBLIC)

    def _names_a_secret(self, part: Part) -> bool:
        return part.literal or bool(self._secrets.matching(_fold(part.text.replace("*", ""))))


def _checked(pattern: str) -> str:
    text = pattern.lstrip() if pattern.endswith("\\ ") else pattern.strip()
    unescaped = re.sub(r"\\\W", "_", text)
    for mistake, advice in _MISTAKES.items():
        if re.search(mistake, unescaped):
            raise InputError(advice, ("policy", "paths", pattern))
    return text


def _fold(text: str) -> str:
    """One spelling for all that some file system takes for the same name."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def _spelled_paths(glob: Glob) -> list[str]:
    parts = glob.parts[1:] if glob.parts[0].text == ANY_DEPTH else glob.parts
    return list(accumulate((part.head for part in takewhile(lambda part: part.literal, parts)), "{}/{}".format))


def escape(rel: str) -> str:
    """The pattern that matches just this path."""
    return re.sub(r"[\\*?\[{]|^[!#~ ]| \Z", r"\\\g<0>", rel)


def owns(patterns: Sequence[str], rel: str) -> bool:
    """Whether a todo's `files` cover a file. They start at the workspace, and a folder covers what is in it."""
    cursor = _owned(tuple(patterns))
    *folders, name = rel.split("/")
    for folder in folders:
        if cursor.matching(folder, folder=True):
            return True
        cursor = cursor.enter(folder)
    return bool(cursor.matching(name))


@lru_cache(maxsize=1024)
def _owned(patterns: tuple[str, ...]) -> Cursor:
    return Cursor.start([parse(pattern, True) for pattern in patterns])


def overlap(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether two todos' `files` might cover one file. It errs only towards yes."""
    return any(_may_meet(parse(one, True), parse(other, True)) for one in a for other in b)


def _may_meet(one: Glob, other: Glob) -> bool:
    for a, b in zip(one.parts, other.parts, strict=False):
        if ANY_DEPTH in (a.text, b.text):
            return True
        if a.literal or b.literal:
            if not (b.matches(a.head) if a.literal else a.matches(b.head)):
                return False
        elif not (
            (a.head.startswith(b.head) or b.head.startswith(a.head))
            and (a.tail.endswith(b.tail) or b.tail.endswith(a.tail))
        ):
            return False
    return True
