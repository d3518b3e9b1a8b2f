import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from mobula.runtime.tools.sql import Row, SqlError, execute

ROWS = [
    Row("a", "First", "Do it", "done", files=["src/**"], output="CANARY-OUTPUT"),
    Row("b", "Second", depends_on=["a"]),
    Row("c", "Third", depends_on=["b"]),
    Row("d", "Fourth", status="blocked", reason="CANARY-REASON"),
]
TWIN = """CREATE TABLE twin (id TEXT NOT NULL, title TEXT NOT NULL, description TEXT,
    status TEXT DEFAULT 'pending', agent_type TEXT DEFAULT 'general-purpose', files TEXT, output TEXT, reason TEXT,
    created_at TEXT, updated_at TEXT);"""
GUESS = "CREATE TABLE guess AS SELECT 'CANARY-OUTPUT' AS output;"


def run(query, scratch=None, rows=ROWS):
    return execute(query, rows, scratch)


def failure(query, scratch=None):
    with pytest.raises(SqlError) as caught:
        run(query, scratch)
    return caught.value


def test_the_readiness_query():
    done = run("""SELECT * FROM todos WHERE status = 'pending' AND id NOT IN (
        SELECT todo_id FROM todo_deps td JOIN todos t ON td.depends_on = t.id WHERE t.status != 'done');""")
    assert [line.split(" | ")[0] for line in done.text.splitlines()] == ["id", "b"]
    assert (done.changed, done.deleted, done.scratch) == ([], [], None)


def test_a_plan_as_models_write_it():
    done = run("""
        BEGIN TRANSACTION;
        CREATE TABLE IF NOT EXISTS todos (id TEXT PRIMARY KEY, title TEXT NOT NULL);
        CREATE TABLE IF NOT EXISTS todo_deps (todo_id TEXT, depends_on TEXT);
        CREATE INDEX IF NOT EXISTS by_status ON todos(status);
        -- it's a comment; really
        INSERT INTO todo_deps VALUES ('y', 'z'), ('y', 'a');
        INSERT INTO todos (id, title, description, files, created_at) VALUES
            ('z', 'Zed; it''s natural', NULL, '["a,b.py", "é/**"]', datetime('now')),
            ('y', 'Why', 'Select * from todos', 'x.py, docs/**', NULL);
        COMMIT; /* done; */""")
    assert done.changed == [
        Row("z", "Zed; it's natural", files=["a,b.py", "é/**"]),
        Row("y", "Why", "Select * from todos", files=["x.py", "docs/**"], depends_on=["z", "a"]),
    ]
    assert (done.text, done.scratch, done.read) == ("4 rows changed", None, {"id"})


def test_an_update_keeps_the_cells_that_it_did_not_write():
    done = run("UPDATE todos SET status = 'Pending', updated_at = datetime('now') WHERE id IN ('a', 'b')")
    assert done.changed == [replace(ROWS[0], status="pending")]
    assert done.read == {"id", "status"}


def test_later_statements_see_earlier_writes():
    done = run("UPDATE todos SET reason = 'mine' WHERE id = 'b'; SELECT reason FROM todos WHERE reason NOT NULL")
    assert done.text == "reason\nmine\nCANARY-REASON\n\n1 row changed"
    assert done.changed == [replace(ROWS[1], reason="mine")]


def test_upserts_deletions_and_dependencies():
    done = run("""INSERT INTO todos (id, title) VALUES ('d', 'New') ON CONFLICT DO UPDATE SET title = excluded.title;
        DELETE FROM todos WHERE id = 'c'; DELETE FROM todo_deps WHERE todo_id = 'b'""")
    assert done.changed == [replace(ROWS[1], depends_on=[]), replace(ROWS[3], title="New")]
    assert done.deleted == ["c"]
    assert run("DELETE FROM todos").deleted == ["a", "b", "c", "d"]
    assert run("INSERT INTO todos (id, title) VALUES (1, 2)", rows=[]).changed == [Row("1", "2")]


def test_own_tables_last_between_calls():
    scratch = run("CREATE TABLE notes (text); CREATE VIEW results AS SELECT output FROM todos").scratch
    scratch = run("INSERT INTO notes VALUES ('kept')", scratch).scratch
    done = run("DELETE FROM notes WHERE 0; SELECT * FROM notes", scratch)
    assert (done.text, done.scratch, done.read) == ("text\nkept", None, {"id"})
    done = run("SELECT * FROM results LIMIT 1", scratch)
    assert "CANARY-OUTPUT" in done.text and "output" in done.read
    assert "no such table" in str(failure("SELECT * FROM notes", run("DROP TABLE notes", scratch).scratch))


def test_own_tables_hold_nothing_of_the_todos():
    scratch = run("CREATE TABLE notes (text); SELECT * FROM todos").scratch
    assert b"notes" in scratch and b"CANARY" not in scratch and b"Second" not in scratch


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM todos WHERE id = 'a'",
        "SELECT id FROM main.TODOS WHERE \"OUTPUT\" LIKE 'CANARY%'",
        "WITH t AS (SELECT id, output FROM todos) SELECT id FROM t WHERE output NOT NULL",
        "UPDATE todos SET title = output WHERE id = 'a' RETURNING id",
        "DELETE FROM todos WHERE id = 'a' RETURNING *",
        GUESS + "SELECT id FROM todos JOIN guess USING (output)",
        GUESS + "SELECT id FROM todos NATURAL JOIN guess",
        GUESS + "CREATE VIEW v AS SELECT id FROM todos NATURAL JOIN guess; SELECT * FROM v",
        TWIN + "INSERT INTO twin SELECT * FROM todos; SELECT id FROM twin WHERE output = 'CANARY-OUTPUT'",
    ],
)
def test_every_route_to_a_column_works_and_is_reported(query):
    done = run(query)
    assert done.text.splitlines()[1].split(" | ")[0] == "a"
    assert "output" in done.read


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*), max(title) FROM todos JOIN todo_deps ON id = todo_id",
        "UPDATE todos SET output = 'CANARY-OUTPUT', reason = NULL WHERE id = 'a'",
        "CREATE TABLE copy AS SELECT id, title FROM todos",
        TWIN + "INSERT INTO twin SELECT * FROM 'todos'; SELECT output FROM twin",
    ],
)
def test_results_that_are_not_read_have_no_influence(query):
    other = [replace(row, output="x" * 50_000, reason="y") for row in ROWS]
    assert not run(query).read & {"output", "reason"}
    assert run(query) == run(query, rows=other)


def test_an_error_reports_what_it_may_quote():
    error = pickle.loads(pickle.dumps(failure("SELECT json_extract('{}', output) FROM todos")))
    assert "CANARY-OUTPUT" in error.outcome.text and error.outcome.failed and "output" in error.read


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (" ; -- nothing", "empty"),
        ("SELECT 1; SELEC 2", "Statement 2: near"),
        ("SELECT 'open", "unrecognized token"),
        ("SELECT ?", "bindings"),
        ("SELECT '\0'", "NUL"),
        pytest.param("SELECT 1" + " " * 2_000_000, "longer than", id="long"),
        ("SELECT owner FROM todos", "todos(id, title"),
        ("INSERT INTO todos (id, title) VALUES ('a', 'Again')", "UNIQUE"),
        ("INSERT INTO todos (title) VALUES ('No id')", "NOT NULL"),
        ("INSERT INTO todos (id, title) VALUES ('e', x'')", "must be text"),
        ("UPDATE todos SET title = CAST(x'ff' AS TEXT)", "UTF-8"),
        ("INSERT INTO todo_deps VALUES ('x', 'a'), ('y', 'a')", "do not exist: x, y"),
        ("UPDATE todos SET status = 'finished'", "pending, in_progress"),
        ("UPDATE todos SET files = '[1]'", "Write the files"),
        ("UPDATE todos SET id = 'z' WHERE id = 'a'", "cannot change"),
        ("DROP TABLE IF EXISTS todos", "dropped or altered"),
        ("ALTER TABLE todo_deps ADD COLUMN why", "dropped or altered"),
        ("CREATE TEMP TABLE Todos (id)", "already exists"),
        ("CREATE TRIGGER t AFTER INSERT ON todos BEGIN SELECT 1; END", "Triggers"),
        ("DELETE FROM todos; ROLLBACK", "one transaction"),
        ("PRAGMA writable_schema = ON", "only pragma"),
        ("SELECT * FROM pragma_database_list", "only pragma"),
        ("SELECT load_extension('none')", "Extensions"),
        ("CREATE TABLE big AS SELECT zeroblob(1100000)", "limit is 1,000,000"),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n", "more than 0.5 s"),
        ("SELECT instr(hex(zeroblob(4000000)), hex(zeroblob(2000000)) || 'x')", "more than 0.5 s"),
        ("SELECT max(" + ", ".join(f"zeroblob(3000000{i}) || ''" for i in range(10)) + ")", "more than"),
    ],
)
def test_failures_say_why_and_leave_the_tool_working(query, message):
    assert message in str(failure(query))
    assert run("SELECT count(*) AS n FROM todos").text == "n\n4"


@pytest.mark.parametrize("query", ["ATTACH '{}' AS other", "VACUUM INTO '{}'", "COMMIT; VACUUM INTO '{}'"])
def test_no_file_is_reached(query, tmp_path):
    failure(query.format(tmp_path / "other.db"))
    assert not list(tmp_path.iterdir())


def test_results_are_bounded_and_stay_in_their_cells():
    many = [Row(f"t{i}", "Title", output="x" * 30_000 if i == 0 else None) for i in range(10_000)]
    lines = run("SELECT id FROM todos", rows=many).text.splitlines()
    assert len(lines) == 202 and "LIMIT and OFFSET" in lines[-1]
    text = run("SELECT output FROM todos;" * 50, rows=many).text
    assert len(text) < 21_000 and "substr()" in text and "left out" in text
    assert run("SELECT 'a|b' || char(10) || '\ud800' AS x, x'00' AS y").text == "x | y\na\\|b\\n? | <1 bytes>"
    assert "agent_type" in run("PRAGMA table_info(todos)").text
    assert run("SELECT value FROM todos, json_each(files)").text == "value\nsrc/**"


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda i: run("SELECT id FROM todos", rows=[Row(str(i), "T")]).text, range(40))
    assert list(texts) == [f"id\n{i}" for i in range(40)]
