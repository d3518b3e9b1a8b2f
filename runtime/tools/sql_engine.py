"""The process in which a model's SQL runs. It is started by path and imports only the standard library.

SQLite cannot be interrupted inside one function call, and its memory limit holds for a whole process, so only a process
of its own bounds both. It is given a column of `todos` only when it asks, so what it asked for is all that it can know.
"""

import pickle
import re
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

MAX_SECONDS = 0.5  # of processor time, so that a busy machine fails no query
MAX_MEMORY = 256 * 2**20
MAX_SCRATCH = 1_000_000
MAX_ROWS = 200
MAX_TEXT = 20_000

COLUMNS = ("id", "title", "description", "status", "agent_type", "files", "output", "reason")
UNREAD = b""  # what a cell holds until its column is asked for
TABLES = ("todos", "todo_deps")
SCHEMA = """
CREATE TABLE todos (id TEXT PRIMARY KEY NOT NULL, title TEXT NOT NULL, description TEXT, status TEXT DEFAULT 'pending',
  agent_type TEXT DEFAULT 'general-purpose', files TEXT, output TEXT, reason TEXT, created_at TEXT, updated_at TEXT);
CREATE TABLE todo_deps (todo_id TEXT NOT NULL, depends_on TEXT NOT NULL, PRIMARY KEY (todo_id, depends_on));
"""
_PROSE = r"'[^']*'?|--[^\n]*|/\*.*?(?:\*/|\Z)"
_TOKEN = re.compile(rf"""({_PROSE})|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?|;""", re.DOTALL)


class Rejected(Exception):
    """The call fails, for a reason that the model is told."""


def send(*message: Any) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Nothing handles the timer's signal, so it ends the process wherever SQLite is. Zero stops the clock."""
    left, _ = signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, left)


def ask(columns: list[str]) -> Any:
    send("ask", columns)
    return pickle.load(sys.stdin.buffer)


def statements(query: str) -> Iterator[str]:
    start = 0
    for token in _TOKEN.finditer(query):
        if token[0] == ";":
            yield query[start : token.start()]
            start = token.end()
    yield query[start:]


def code_of(sql: str) -> str:
    """The SQL in lower case, without its strings and comments."""
    return _TOKEN.sub(lambda token: " " if token[1] else token[0], sql).lower().strip()


def unreported_reads(code: str) -> set[str]:
    """SQLite's authorizer hears nothing of the columns that a join matches by name, nor of a whole-table copy."""
    if re.search(r"\bnatural\b|\*\s*from\W+(main\W+)?todos\b", code):
        return set(COLUMNS)
    return {word for names in re.findall(r"\busing\s*\(([^)]*)", code) for word in re.findall(r"\w+", names)}


def table(cursor: sqlite3.Cursor, room: int) -> str:
    def cell(value: object) -> str:
        if isinstance(value, bytes):
            return f"<{len(value)} bytes>"
        return "NULL" if value is None else str(value)[:MAX_TEXT].replace("\n", "\\n").replace("|", "\\|")

    lines = [" | ".join(cell(column[0]) for column in cursor.description)]
    room -= len(lines[0])
    for count, row in enumerate(cursor):
        line = " | ".join(map(cell, row))
        room -= len(line) + 1
        if count == 0 and room < 0:
            return f"{lines[0]}\n{line[:room]}\n(Cut short. Use substr() for the rest, and LIMIT and OFFSET for rows.)"
        if count == MAX_ROWS or room < 0:
            return "\n".join([*lines, f"(Only the first {count} rows. Use LIMIT and OFFSET, or fewer columns.)"])
        lines.append(line)
    return "\n".join(lines if len(lines) > 1 else [*lines, "(no rows)"])


class Projection:
    """One call's database: the session's own tables, and as much of the todos as its statements need."""

    def __init__(self, db: sqlite3.Connection, scratch: bytes | None) -> None:
        self.db = db
        if scratch:
            db.deserialize(scratch)
        db.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA foreign_keys = OFF; {SCHEMA} BEGIN;")
        self.schema = self.own_schema()
        self.views = "\n".join(sql for kind, sql in self.schema if kind == "view")
        self.loaded: dict[str, list[Any]] = {}
        self.has_deps = False
        self.wanted = {"id"} | unreported_reads(code_of(self.views))
        self.targets: set[str] = set()  # the tables that the present statement may write
        self.written: set[str] = set()
        self.refusal: str | None = None
        self.changes = 0

    def own_schema(self) -> list[tuple[str, str]]:
        return self.db.execute("SELECT type, sql FROM main.sqlite_master WHERE sql IS NOT NULL").fetchall()

    def authorize(self, action: int, first: str | None, second: str | None, *_: str | None) -> int:
        name, detail = (first or "").lower(), (second or "").lower()
        refusal = None
        match action:
            case sqlite3.SQLITE_READ if name == "todos":
                self.wanted.add(detail)
            case sqlite3.SQLITE_UPDATE if (name, detail) == ("todos", "id"):
                refusal = "A todo's id cannot change. Delete the todo and insert a new one."
            case sqlite3.SQLITE_INSERT | sqlite3.SQLITE_UPDATE | sqlite3.SQLITE_DELETE:
                self.targets.add(name)
            case sqlite3.SQLITE_TRANSACTION if name != "rollback":
                return sqlite3.SQLITE_IGNORE
            case sqlite3.SQLITE_TRANSACTION | sqlite3.SQLITE_SAVEPOINT:
                refusal = "ROLLBACK and savepoints are not available: each call is one transaction."
            case sqlite3.SQLITE_CREATE_INDEX if detail in TABLES:
                return sqlite3.SQLITE_IGNORE
            case sqlite3.SQLITE_DROP_TABLE | sqlite3.SQLITE_ALTER_TABLE if name in TABLES or detail in TABLES:
                refusal = "todos and todo_deps cannot be dropped or altered. Create a table of your own instead."
            case sqlite3.SQLITE_CREATE_TEMP_TABLE | sqlite3.SQLITE_CREATE_TEMP_VIEW if name in TABLES:
                refusal = f"The table {name} already exists. Choose another name."
            case sqlite3.SQLITE_PRAGMA if name != "table_info":
                refusal = "The only pragma available is table_info."
            case sqlite3.SQLITE_CREATE_TRIGGER | sqlite3.SQLITE_CREATE_TEMP_TRIGGER | sqlite3.SQLITE_CREATE_VTABLE:
                refusal = "Triggers and virtual tables are not available. Use plain tables and views."
            case sqlite3.SQLITE_ATTACH | sqlite3.SQLITE_DETACH:
                refusal = "Other databases are not available. Create your tables in this one."
            case sqlite3.SQLITE_FUNCTION if detail in ("load_extension", "fts3_tokenizer"):
                refusal = "Extensions are not available."
        self.refusal = self.refusal or refusal
        return sqlite3.SQLITE_DENY if refusal else sqlite3.SQLITE_OK

    @contextmanager
    def guarded(self) -> Iterator[None]:
        self.db.set_authorizer(self.authorize)
        try:
            yield
        except sqlite3.Error as error:
            raise Rejected(self.refusal or f"{str(error)[:1000]}.") from None
        finally:
            self.db.set_authorizer(None)

    @time_limit(0)
    def load_deps(self) -> None:
        self.db.executemany("INSERT OR IGNORE INTO main.todo_deps VALUES (?, ?)", ask(["depends_on"]))
        self.has_deps = True

    @time_limit(0)
    def load(self, missing: list[str]) -> None:
        values = ask(missing)
        if self.loaded:  # cells that an earlier statement wrote keep their new values
            cells = ", ".join(f"{name} = iif({name} = x'', ?, {name})" for name in missing)
            rows = zip(*values, self.loaded["id"], strict=True)
            self.db.executemany(f"UPDATE main.todos SET {cells} WHERE id = ?", rows)
        else:
            cells = ", ".join("?" if name in missing else "x''" for name in COLUMNS)
            self.db.executemany(f"INSERT INTO main.todos VALUES ({cells}, NULL, NULL)", zip(*values, strict=True))
        self.loaded.update(zip(missing, values, strict=True))

    def run(self, statement: str, code: str, room: int) -> str | None:
        self.targets.clear()
        self.wanted |= unreported_reads(code)
        with self.guarded():  # compiling alone tells the authorizer what the statement reads
            self.db.execute(statement if code.startswith("explain") else f"EXPLAIN {statement}").close()
        if missing := [name for name in COLUMNS if name in self.wanted and name not in self.loaded]:
            self.load(missing)
        if not self.has_deps and "todo_deps" in (statement + self.views).lower():
            self.load_deps()
        before = self.db.total_changes
        with self.guarded(), closing(self.db.execute(statement)) as cursor:
            text = table(cursor, room) if cursor.description else None
        if count := self.db.total_changes - before:
            self.changes += count
            self.written |= self.targets
        return text

    @time_limit(0)
    def altered(self) -> tuple[list[Any], list[str], list[Any] | None]:
        """The rows that differ from what was loaded, the ids that are gone, and all dependencies if any was written."""
        deps = None
        if "todo_deps" in self.written:
            deps = self.db.execute("SELECT * FROM main.todo_deps ORDER BY rowid").fetchall()
        if "todos" not in self.written:
            return [], [], deps
        ids = self.loaded["id"]
        before = set(zip(*(self.loaded.get(name, [UNREAD] * len(ids)) for name in COLUMNS), strict=True))
        rows = self.db.execute(f"SELECT {', '.join(COLUMNS)} FROM main.todos ORDER BY rowid").fetchall()
        present = {row[0] for row in rows}
        return [row for row in rows if row not in before], [key for key in ids if key not in present], deps

    def scratch(self) -> bytes | None:
        if self.written.issubset(TABLES) and self.own_schema() == self.schema:
            return None
        self.db.executescript("DROP TABLE main.todos; DROP TABLE main.todo_deps; VACUUM;")
        if len(image := self.db.serialize()) > MAX_SCRATCH:
            raise Rejected(f"Your own tables would take {len(image):,} bytes, and the limit is {MAX_SCRATCH:,}.")
        return image


@time_limit(MAX_SECONDS)
def answer(query: str, scratch: bytes | None) -> tuple[Any, ...]:
    with closing(sqlite3.connect(":memory:", isolation_level=None, cached_statements=0)) as db:
        db.execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY}")
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_MEMORY // 8)
        projection = Projection(db, scratch)
        parts = [(statement, code) for statement in statements(query) if (code := code_of(statement))]
        if not parts:
            raise Rejected("The query is empty.")
        texts, room = [], MAX_TEXT
        for number, (statement, code) in enumerate(parts, 1):
            try:
                text = projection.run(statement, code, room)
            except Rejected as error:
                raise Rejected(f"Statement {number}: {error}" if len(parts) > 1 else str(error)) from None
            if text and room > 0:
                room -= len(text)
                texts.append(text)
            elif text and not texts[-1].startswith("(Further"):
                texts.append("(Further results are left out. Ask for them in another call.)")
        if projection.changes or not texts:
            texts.append(f"{projection.changes} row{'' if projection.changes == 1 else 's'} changed")
        return "\n\n".join(texts), *projection.altered(), projection.scratch()


def serve() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the thread that started this process may have blocked signals
    while True:
        try:
            send("done", answer(*pickle.load(sys.stdin.buffer)))
        except (Rejected, sqlite3.Error) as error:
            send("failed", str(error))
        except MemoryError:
            send("failed", f"The query needs more than {MAX_MEMORY >> 20} MB of memory. Ask for less.")


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the caller is gone
        serve()
