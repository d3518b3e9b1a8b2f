"""What a command gets of the user's environment: the programs on PATH, and nothing that holds a secret."""

import os
import sys
from contextlib import suppress
from functools import lru_cache

from mobula.runtime.workspace.sandbox import SYSTEM
from mobula.runtime.workspace.tree import inside

_VARIABLES = (
    *("PATH", "HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT"),
    *("PYENV_VERSION", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "JAVA_HOME", "GOROOT", "GOPATH"),
)
# Beside a `bin` folder, these belong to the programs in it. The rest may be anything, such as cargo's credentials.
_PARTS = ("bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
# Any of these marks a folder that is a toolchain throughout: conda, pyenv and its kin, a JDK, Go, Homebrew.
_WHOLE = ("conda-meta", "shims", "jmods", "pkg/tool", "Cellar")
_IN_HOME = (".rustup", ".cargo/registry", ".pyenv/versions", ".local/share/uv/python", "go/pkg/mod", ".m2/repository")


def environment() -> dict[str, str]:
    kept = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {"PATH": os.defpath, "HOME": os.path.expanduser("~"), "LANG": "C.UTF-8", "TERM": "dumb", **kept}


def folders(workspace: str) -> list[str]:
    """What to mount read-only, so that the programs on PATH and mobula's own Python run."""
    named = tuple(os.environ.get(name, "") for name in ("RUSTUP_HOME", "JAVA_HOME", "GOROOT"))
    return _folders(workspace, os.path.expanduser("~"), tuple(os.get_exec_path()), named)


@lru_cache(maxsize=16)
def _folders(workspace: str, home: str, path: tuple[str, ...], named: tuple[str, ...]) -> list[str]:
    def is_trusted(place: str) -> bool:
        """Links in the workspace lead wherever an agent chose, so they are never followed."""
        spellings = (place, os.path.realpath(place))
        return os.path.isabs(place) and all(inside(spelling, workspace) is None for spelling in spellings)

    found = {*named, *(os.path.join(home, name) for name in _IN_HOME)}
    waiting = [*map(os.path.normpath, path), f"{sys.prefix}/bin", f"{sys.base_prefix}/bin"]
    visited = set()
    for programs in waiting:
        if programs in visited or not is_trusted(programs):
            continue
        visited.add(programs)
        found |= {programs, *_belongings(programs, home)}
        if inside(os.path.realpath(programs), "/usr") is None or programs == "/usr/local/bin":
            waiting += _linked_from(programs)
    # Neither the home folder nor one around the workspace is shown whole, even if it is on PATH.
    wide = (home, workspace, "/tmp")
    usable = {p for p in found if is_trusted(p) and os.path.exists(p) and all(inside(w, p) is None for w in wide)}
    outer = {*usable, *SYSTEM}
    return sorted(p for p in usable - set(SYSTEM) if not any(inside(p, other) for other in outer))


def _belongings(programs: str, home: str) -> list[str]:
    prefix, name = os.path.split(programs)
    if name not in ("bin", "sbin", "shims") or prefix == home:
        return []
    whole = any(os.path.exists(os.path.join(prefix, mark)) for mark in _WHOLE)
    return [prefix] if whole else [os.path.join(prefix, part) for part in _PARTS]


def _linked_from(programs: str) -> list[str]:
    """The `bin` folders that links here point into, as those of pipx and of a virtual environment do."""
    with suppress(OSError), os.scandir(programs) as entries:
        targets = (os.path.join(programs, os.readlink(entry.path)) for entry in entries if entry.is_symlink())
        parents = {os.path.dirname(os.path.normpath(target)) for target in targets}
        return [parent for parent in parents if os.path.basename(parent) == "bin"]
    return []
