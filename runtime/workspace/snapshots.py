"""What a run changed in the workspace, for `mobula diff` and `mobula undo`."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from msgspec import Struct

from mobula.runtime.workspace.folder import Manifest, differing, names, parents
from mobula.runtime.workspace.gitstore import GitStore
from mobula.runtime.workspace.moves import Change, move
from mobula.runtime.workspace.records import load, locked, save


class Undone(Struct):
    """A file is in both lists if the user edited it between two stretches, and only the later one was taken back."""

    restored: list[str]
    left: list[str]


class _Start(Struct):
    files: Manifest
    ignored: list[str]


class _Ledger(Struct):
    open: bool = False
    changes: dict[str, list[Change]] = {}  # oldest first; a file has several only if the user edited it in between


class Snapshots:
    """A run works in stretches. Whatever changes during one is the run's, and whatever changes between is not."""

    def __init__(self, run_dir: Path, workspace: Path, hidden: Sequence[str] = ()) -> None:
        self._store = GitStore(run_dir, workspace, hidden)
        home = self._store.run_dir / "snapshots"
        self._lock, self._ledger, self._start = home / "lock", home / "ledger", home / "start"

    def begin(self) -> None:
        """Open a stretch, unless one is open."""
        with locked(self._lock):
            ledger = self._load()
            if not ledger.open:
                save(self._start, _Start(self._store.scan(ledger.changes), self._store.ignored()))
                save(self._ledger, _Ledger(True, ledger.changes))

    def end(self) -> None:
        """Close the stretch, if one is open."""
        with locked(self._lock):
            if (ledger := self._load()).open:
                save(self._ledger, _Ledger(False, self._changes(ledger)))

    def diff(self) -> str:
        """A unified diff of what the run changed and `undo` has not taken back."""
        with locked(self._lock):
            changes = self._changes(self._load())
            layers = zip_longest(*changes.values())
            return "".join(self._patch({p: c for p, c in zip(changes, layer, strict=True) if c}) for layer in layers)

    def undo(self) -> Undone:
        """Close any open stretch, and take back the run's changes to the files that nobody has changed since."""
        self.end()
        with locked(self._lock):
            ledger = self._load()
            if not ledger.changes:
                return Undone([], [])
            back = {path: Change(history[-1].after, history[-1].before) for path, history in ledger.changes.items()}
            with self._store.reader() as read:
                restored = move(self._store.workspace, back, read)
            for path in restored:
                ledger.changes[path].pop()
            ledger.changes = {path: history for path, history in ledger.changes.items() if history}
            save(self._ledger, ledger)
            return Undone(names(restored), names(ledger.changes))

    def _load(self) -> _Ledger:
        return load(self._ledger, _Ledger) or _Ledger()

    def _changes(self, ledger: _Ledger) -> dict[str, list[Change]]:
        """The ledger's changes, with those of the open stretch up to now."""
        if not ledger.open:
            return ledger.changes
        start = load(self._start, _Start)
        assert start
        now, ignored = self._store.scan(start.files), set(start.ignored)
        for path in differing(start.files, now):
            if path not in start.files and not ignored.isdisjoint([path, *parents(path)]):
                continue  # it may have been there all along, and only the ignore rules are new
            change = Change(start.files.get(path), now.get(path))
            history = ledger.changes.setdefault(path, [])
            if history and history[-1].after == change.before:
                change.before = history.pop().before
            if change.before != change.after:
                history.append(change)
        return {path: history for path, history in ledger.changes.items() if history}

    def _patch(self, changes: dict[str, Change]) -> str:
        before: Manifest = {}
        after: Manifest = {}
        notes = []
        for path, change in changes.items():
            old, new = change.before, change.after
            if (old and old.opaque) or (new and new.opaque):
                notes.append(f"Too large or unreadable, and changed: {path}\n")
            elif old and new and old.blob == new.blob and not (old.link or new.link or (old.mode ^ new.mode) & 0o100):
                notes.append(f"Mode changed from {old.mode & 0o777:o} to {new.mode & 0o777:o}: {path}\n")
            else:
                before |= {path: old} if old else {}
                after |= {path: new} if new else {}
        return "".join(names(notes)) + self._store.diff(before, after)
