"""The journal: an append-only table of msgpack records in SQLite. Everything else about a run is computed from it."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import msgspec

from mobula.policies.errors import InputError
from mobula.policies.levels import Level
from mobula.runtime.records import Entry, Record, type_of

FORMAT_VERSION = 1

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE log (
    seq INTEGER PRIMARY KEY, timestamp REAL, clock REAL, session TEXT, level TEXT, type TEXT, record BLOB
);
CREATE INDEX log_by_session ON log (session);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_LEVELS = {level.value: level for level in Level}
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


class Journal:
    """A reader. It may be open in any process while the supervisor writes."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, isolation_level=None, check_same_thread=False)
        try:
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has journal format {version}, from a newer version of mobula; this one reads format "
                    f"{FORMAT_VERSION}. Upgrade mobula to open it."
                )
        except sqlite3.DatabaseError as error:
            self._db.close()
            raise InputError(f"{path} cannot be read as a journal: {error}.") from None
        except InputError:
            self._db.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    def entries(self, after: int = 0, limit: int = -1) -> Iterator[Entry]:
        return self._select("seq > ?", after, limit=limit)

    def of_session(self, session: str) -> Iterator[Entry]:
        return self._select("session = ?", session)

    def of_run(self, *kinds: type[Record]) -> Iterator[Entry]:
        """The records of these kinds that belong to no session."""
        return self._select(f"session IS NULL AND type IN ({','.join('?' * len(kinds))})", *map(type_of, kinds))

    def of_kinds(self, *kinds: type[Record]) -> Iterator[Entry]:
        return self._select(f"type IN ({','.join('?' * len(kinds))})", *map(type_of, kinds))

    def at(self, seq: int) -> Entry:
        return next(self._select("seq = ?", seq))

    def last_seq(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(seq), 0) FROM log").fetchone()[0])

    def _select(self, where: str, *values: object, limit: int = -1) -> Iterator[Entry]:
        query = f"SELECT seq, timestamp, clock, session, level, record FROM log WHERE {where} ORDER BY seq LIMIT ?"
        for seq, timestamp, clock, session, level, record in self._db.execute(query, (*values, limit)):
            yield Entry(seq, timestamp, clock, session, _LEVELS[level], _decode(record))


class Writer(Journal):
    """The one writer. Records wait in memory until `commit`, which stores all of them or none."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._db.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 4000;")
        self._seq = self.last_seq()
        self._rows: list[tuple[object, ...]] = []
        self._waiting: list[Entry] = []
        self._sync = False
        self._secrets: set[bytes] = set()

    @staticmethod
    def create(path: Path) -> None:
        db = sqlite3.connect(path, isolation_level=None)
        db.executescript(_SCHEMA)
        db.close()

    def withhold(self, secrets: Iterable[str]) -> None:
        """Blank out these texts wherever a record holds them."""
        self._secrets.update(secret.encode() for secret in secrets)

    def append(self, record: Record, session: str | None, level: Level, clock: float) -> Entry:
        body = _encode(record)
        for secret in self._secrets:
            if secret in body:
                body = body.replace(secret, b"*" * len(secret))  # of one length, so that the encoding holds
                record = _decode(body)
        self._seq += 1
        entry = Entry(self._seq, time.time(), clock, session, level, record)
        self._rows.append((entry.seq, entry.timestamp, clock, session, level.value, record.__struct_config__.tag, body))
        self._waiting.append(entry)
        return entry

    def of_session(self, session: str) -> Iterator[Entry]:
        yield from super().of_session(session)
        yield from [entry for entry in self._waiting if entry.session == session]

    def at(self, seq: int) -> Entry:
        waiting = self._waiting
        return waiting[seq - waiting[0].seq] if waiting and seq >= waiting[0].seq else super().at(seq)

    def sync_next(self) -> None:
        """Make the next commit survive a power cut. Any commit survives the death of the process."""
        self._sync = True

    def commit(self) -> None:
        if not self._rows:
            return
        rows, self._rows, self._waiting = self._rows, [], []
        if self._sync:
            self._db.execute("PRAGMA synchronous = FULL")
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        if self._sync:
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._sync = False
