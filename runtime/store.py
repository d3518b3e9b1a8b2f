"""Where runs are kept, and who holds one."""

import fcntl
import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from mobula.policies.errors import InputError, MobulaError, suggest
from mobula.runtime.journal import Journal, Writer

_RUN_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def home() -> Path:
    if given := os.environ.get("MOBULA_HOME"):
        return Path(given).expanduser().resolve()
    import platformdirs

    return platformdirs.user_state_path("mobula").resolve()


def made_home() -> Path:
    path = home()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Runs cannot be stored in {path}: {error.strerror}. Set MOBULA_HOME to a folder.") from None
    return path


def try_lock(path: Path, patience: float = 0) -> BinaryIO | None:
    """An exclusive lock that lasts until the file is closed or its process dies."""
    file = path.open("ab")
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
            time.sleep(0.01)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.journal = path / "journal.db"
        self.address_file = path / "address"  # names the socket of the supervisor, while there is one
        self.first_request = path / "first"  # the run's first work, until the journal has it

    @classmethod
    def named(cls, run_id: str) -> "RunFolder":
        if not _RUN_ID.fullmatch(run_id):
            raise InputError(f"{run_id!r} cannot be a run id. Use up to 100 letters, digits, '_', '.' and '-'.")
        return cls(home() / "runs" / run_id)

    @classmethod
    def fresh(cls, run_id: str | None) -> "RunFolder":
        """A folder that holds no run yet. Nothing is written until `create`."""
        folder = cls.named(run_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}")
        folder._refuse_if_taken()
        return folder

    @classmethod
    def find(cls, run_id: str) -> "RunFolder":
        folder = cls.named(run_id)
        if not folder.journal.exists():
            raise InputError(f"There is no run {run_id!r} in {home()}. {suggest(run_id, (f.id for f in cls.all()))}")
        return folder

    @classmethod
    def all(cls) -> list["RunFolder"]:
        return [cls(path.parent) for path in home().glob("runs/*/journal.db")]

    def _refuse_if_taken(self) -> None:
        if self.journal.exists():
            raise InputError(f"The run {self.id!r} exists already. Choose another id, or `mobula resume {self.id}`.")

    def create(self) -> BinaryIO:
        """Make the run, and hold it."""
        made_home()
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = self.hold()
        self._refuse_if_taken()
        draft = self.path / "journal.new"
        draft.unlink(missing_ok=True)
        Writer.create(draft)
        draft.rename(self.journal)
        return lock

    def hold(self) -> BinaryIO:
        """Become the run's owner. A run is live for as long as someone holds it."""
        if lock := try_lock(self.path / "owner.lock", patience=0.2):  # `live` takes the lock for an instant
            return lock
        raise InputError(
            f"The run {self.id!r} is live in another process. Follow it: `mobula events {self.id} --follow`."
        )

    def hold_pen(self) -> BinaryIO:
        """Become the journal's writer. A supervisor whose owner has died may need a moment to notice."""
        if lock := try_lock(self.path / "writer.lock", patience=15):
            return lock
        raise MobulaError(f"An earlier supervisor of the run {self.id!r} is still running.")

    @property
    def live(self) -> bool:
        with (self.path / "owner.lock").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def last_seq(self) -> int:
        if not self.journal.exists():
            return 0
        with self.read() as journal:
            return journal.last_seq()

    def read(self) -> Journal:
        return Journal(self.journal)
