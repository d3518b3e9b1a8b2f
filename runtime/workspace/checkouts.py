"""A folder of its own for each todo, and the merge of its work into the workspace."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from msgspec import Struct

from mobula.policies.errors import MobulaError
from mobula.runtime.workspace.folder import Folder, Manifest, Version, differing, names
from mobula.runtime.workspace.gitstore import GitStore, has_markers
from mobula.runtime.workspace.merging import Resolution, resolve
from mobula.runtime.workspace.moves import Change, move
from mobula.runtime.workspace.records import load, locked, save

Rule = Callable[[str], bool]
_ATTEMPTS = 5


class Merged(Struct):
    """With any conflict, the workspace is as it was and `merged` is empty."""

    conflicts: list[str]
    dropped: list[str]
    merged: list[str]


class _State(Struct):
    base: Manifest  # what the checkout's own changes are measured from
    merged: set[str] = set()
    marked: bool = False  # whether it has ever been given conflict markers


class _Plan(Struct):
    """Writes to the workspace or to a checkout. It is saved first, so that whoever comes after a kill finishes it."""

    key: str
    to_workspace: bool
    changes: dict[str, Change]
    bases: dict[str, Version | None]  # each path's new base, once its change is made


class Checkouts:
    """Each method blocks, and may be called from any thread, and again after a kill."""

    def __init__(self, run_dir: Path, workspace: Path, hidden: Sequence[str] = ()) -> None:
        self._store = GitStore(run_dir, workspace, hidden)
        self._records = self._store.run_dir / "merges"
        self._plan = self._records / "plan"
        self._visible: dict[str, Rule] = {}

    def path(self, key: str) -> Path:
        return self._store.run_dir / "checkouts" / key

    def open(self, key: str, visible: Rule) -> Path:
        """The todo's checkout, made from the workspace as it is now unless it exists."""
        with self._lock(key):
            self._visible[key] = visible
            with self._lock():
                self._recover()
                if self._record(key).exists():
                    return self.path(key)
                files = self._store.scan()
            shutil.rmtree(self.path(key), ignore_errors=True)
            self.path(key).mkdir(parents=True)
            folder, base = Folder(self.path(key)), {path: v for path, v in files.items() if visible(path)}
            with self._store.reader() as read:
                for path, version in list(base.items()):
                    if not version.opaque:
                        folder.write(path, version.mode, read(version))
                        continue
                    with suppress(PermissionError, FileNotFoundError):
                        folder.copy(path, self._store.workspace)
                    del base[path]
                    base |= folder.versions([path])
            save(self._record(key), _State(base))
            return folder.root

    def merge(self, key: str, allowed: Rule) -> Merged:
        """Merge all the allowed changes, or else none, and bring the workspace's changes into the checkout instead.

        The checkout gets files that are new to it only if `open` has told this object which ones it may see.
        """
        with self._lock(key):
            for _ in range(_ATTEMPTS):
                with self._lock():
                    self._recover()
                if not (state := load(self._record(key), _State)):
                    raise MobulaError(f"There is no checkout {key!r} to merge. Open it first.")
                ours = self._store.scan_checkout(Folder(self.path(key)), state.base)
                with self._lock(), self._store.reader() as read:
                    self._recover()
                    if merged := self._attempt(key, state, ours, allowed, read):
                        return merged
            raise MobulaError("The files to merge keep changing. Stop whatever is writing to them, then retry.")

    def close(self, key: str) -> None:
        with self._lock(key):
            with self._lock():
                self._recover()
            self._record(key).unlink(missing_ok=True)
            self._visible.pop(key, None)
            shutil.rmtree(self.path(key), ignore_errors=True)

    def _attempt(
        self, key: str, state: _State, ours: Manifest, allowed: Rule, read: Callable[[Version], bytes]
    ) -> Merged | None:
        """None if the user wrote to one of the files at the last moment."""
        store, base = self._store, state.base
        visible = self._visible.get(key, base.__contains__)
        changed = differing(base, ours)
        wanted = [path for path in changed if allowed(path) and not store.hides(path)]
        theirs = store.store(store.workspace, wanted, {base[path].blob for path in wanted if path in base})

        # A new file whose name is taken by one that the todo was not shown must neither replace nor reveal it.
        taken = {path for path in theirs if path not in base and theirs[path] != ours[path]}
        shown = set(filter(visible, taken.intersection(store.scan()))) if taken else set()
        unseen = taken - shown
        resolved: dict[str, Resolution | None] = {} if key in self._visible else dict.fromkeys(unseen)
        for path in wanted:
            mine = ours.get(path)
            if path in unseen:
                continue
            if state.marked and mine and not mine.opaque and has_markers(read(mine)):
                resolved[path] = None
            else:
                resolved[path] = resolve(store, read, base.get(path), mine, theirs.get(path))
        dropped = names(path for path in changed if path not in resolved)

        results = {path: found.version for path, found in resolved.items() if found}
        removed = {path for path, version in results.items() if version is None}
        conflicts = [
            path
            for path, found in resolved.items()
            if not (found and found.clean) or (found.version and store.workspace.obstacles(path) - removed)
        ]
        if not conflicts:
            changes = {path: Change(theirs.get(path), version) for path, version in results.items()}
            if self._carry_out(_Plan(key, True, changes, {path: ours.get(path) for path in changes})):
                return Merged([], dropped, names(state.merged | changes.keys()))
            return None

        present = {path: version for path, version in store.scan(base).items() if visible(path)}
        untouched = set(filter(visible, differing(base, present))).difference(changed)
        changes = {path: Change(base.get(path), present.get(path)) for path in untouched}
        bases = {path: present.get(path) for path in untouched}
        for path in filter(lambda path: path not in theirs or visible(path), results):
            changes[path], bases[path] = Change(ours.get(path), results[path]), theirs.get(path)
        save(self._record(key), _State(base, state.merged, marked=True))
        self._carry_out(_Plan(key, False, changes, bases))
        return Merged(names(conflicts), dropped, [])

    def _carry_out(self, plan: _Plan) -> bool:
        save(self._plan, plan)
        return self._finish(plan)

    def _recover(self) -> None:
        if plan := load(self._plan, _Plan):
            self._finish(plan)

    def _finish(self, plan: _Plan) -> bool:
        """Whether the plan went through. One for the workspace that does not is taken back."""
        state = load(self._record(plan.key), _State)
        assert state
        if all(state.base.get(path) == base for path, base in plan.bases.items()):  # nothing is left to do
            self._plan.unlink()
            return True
        checkout, workspace = Folder(self.path(plan.key)), self._store.workspace
        target, source = (workspace, checkout) if plan.to_workspace else (checkout, workspace)
        back = {path: Change(change.after, change.before) for path, change in plan.changes.items()}
        with self._store.reader() as read:
            try:
                arrived = move(target, plan.changes, read, source)
            except OSError:
                with suppress(OSError):
                    move(target, back, read)
                self._plan.unlink()
                raise
            if plan.to_workspace and len(arrived) < len(plan.changes):
                move(target, back, read)
                self._plan.unlink()
                return False
        bases = state.base | {path: plan.bases[path] for path in arrived}
        state.base = {path: version for path, version in bases.items() if version}
        state.merged |= arrived if plan.to_workspace else set()
        save(self._record(plan.key), state)
        self._plan.unlink()
        return True

    def _record(self, key: str) -> Path:
        return self._records / f"{key}.state"

    def _lock(self, key: str = "") -> AbstractContextManager[None]:
        """A checkout's lock or, with no key, the workspace's. Take them in that order."""
        return locked(self._records / f"{key}.lock")
