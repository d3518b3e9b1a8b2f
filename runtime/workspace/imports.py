"""Keeping Python's imports away from files that agents can write.

A script or a notebook has its own folder on `sys.path`, and that is often the workspace. A module that an agent put
there would otherwise run, outside any sandbox, the next time that mobula imports something of that name.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType

_PYTHONS = (sys.prefix, sys.base_prefix)  # which no tool can write, even where they lie in the workspace


def is_writable_entry(entry: str, workspace: str) -> bool:
    """Whether agents in this workspace can write to an entry of `sys.path`."""
    if entry.startswith(tuple(f"{python}/lib" for python in _PYTHONS)):
        return False
    return f"{os.path.realpath(entry)}/".startswith(os.path.join(os.path.realpath(workspace), ""))


class _Guard:
    """What mobula imports, or its libraries do for it, never comes from a workspace. The user's own imports may."""

    workspaces: frozenset[str] = frozenset()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None or not _is_for_mobula(sys._getframe(1)):
            return None
        unsafe = [entry for entry in sys.path if any(is_writable_entry(entry, root) for root in self.workspaces)]
        if not PathFinder.find_spec(name, unsafe):
            return None
        if found := PathFinder.find_spec(name, [entry for entry in sys.path if entry not in unsafe]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r} outside the workspace", name=name)


def _is_for_mobula(frame: FrameType | None) -> bool:
    """Whether the nearest caller that is no library is mobula."""
    while frame:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module.startswith("mobula."):
            return module != "mobula.runtime.tools.shipping"  # which imports the tools that the user named
        if "-packages" not in file and module.partition(".")[0] not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return False


_guard = _Guard()


def guard_imports(workspace: str) -> None:
    """For the rest of this process's life, since what an agent wrote outlasts its run."""
    if any(is_writable_entry(entry, workspace) for entry in sys.path):
        _guard.workspaces |= {workspace}
        if _guard not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _guard)
