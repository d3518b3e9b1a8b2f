import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.folders import ODD, contents, git, put

from mobula.policies.errors import MobulaError
from mobula.runtime.workspace.checkouts import Checkouts, Merged
from mobula.runtime.workspace.folder import MAX_FILE

LINES = "".join(f"line {n}\n" for n in range(40))


def everything(path):
    return True


def not_hr(path):
    return not path.startswith("hr/")


def edited(*numbers):
    return "".join(f"{'edit' if n in numbers else 'line'} {n}\n" for n in range(40))


@pytest.fixture
def checkouts(run_dir, workspace):
    return Checkouts(run_dir, workspace)


def test_a_checkout_is_the_visible_workspace(checkouts, run_dir, workspace):
    shown = {**ODD, ".gitignore": "venv/\n", "inner/a": "1"}
    put(workspace, {**shown, "venv/python": "2", "hr/pay": "3"})
    git(workspace, "init")
    git(workspace / "inner", "init")
    folder = checkouts.open("t", not_hr)
    assert contents(folder) == shown and folder == checkouts.path("t")
    before = contents(workspace)
    assert checkouts.merge("t", everything) == Merged([], [], [])
    assert contents(workspace) == before
    put(folder, {"work": "kept"})
    assert contents(Checkouts(run_dir, workspace).open("t", not_hr)) == shown | {"work": "kept"}
    checkouts.close("t")
    checkouts.close("t")
    assert not folder.exists()


def test_both_sides_changes_are_kept(checkouts, workspace):
    put(workspace, {"a": LINES, "gone": "1", "tool": "\0", "to-dir": "2", "to-file/a": "3", ".gitignore": "*.log"})
    folder = checkouts.open("t", everything)
    shutil.rmtree(folder / "to-file")
    put(folder, {"a": edited(1), "gone": None, "to-dir": None, "to-dir/a": "4", "to-file": "5", "x.log": "junk", **ODD})
    (folder / "tool").chmod(0o755)
    put(workspace, {"a": edited(30), "tool": "\0\0", "users": "6"})
    merged = checkouts.merge("t", everything)
    assert not merged.conflicts and {"a", "gone", "tool", "latin-\\xe9"} < set(merged.merged)
    rest = {"tool": "\0\0", "users": "6", "to-dir/a": "4", "to-file": "5", ".gitignore": "*.log"}
    assert contents(workspace) == {"a": edited(1, 30), **rest, **ODD}
    assert os.access(workspace / "tool", os.X_OK)
    put(workspace, {"a": "the user's"})
    assert checkouts.merge("t", everything) == merged
    assert contents(workspace)["a"] == "the user's"


def test_a_conflict_goes_back_to_the_worker(checkouts, run_dir, workspace):
    put(workspace, {"a": "old\n", "b": LINES, "c": "1", "d": "1"})
    folder = put(checkouts.open("t", not_hr), {"a": "todo\n", "b": edited(1), "new": "2"})
    before = contents(put(workspace, {"a": "user\n", "b": edited(30), "c": "3", "d": None, "e": "4", "hr/pay": "5"}))
    marked = "<<<<<<< this todo\ntodo\n=======\nuser\n>>>>>>> the workspace\n"
    for merger in (checkouts, Checkouts(run_dir, workspace)):
        assert merger.merge("t", everything) == Merged(["a"], [], [])
        assert contents(workspace) == before
        assert contents(folder) == {"a": marked, "b": edited(1, 30), "c": "3", "e": "4", "new": "2"}
    put(folder, {"a": "both\n"})
    assert checkouts.merge("t", everything) == Merged([], [], ["a", "b", "new"])
    assert contents(workspace) == before | {"a": "both\n", "b": edited(1, 30), "new": "2"}


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "markers"),
    [
        ({}, {"a": "todo"}, {"a": "user"}, True),
        ({"a": "1"}, {"a": None}, {"a": "user"}, True),
        ({"a": "1"}, {"a": "todo"}, {"a": None}, True),
        ({"a": "1\r\n"}, {"a": "todo\r\n"}, {"a": "user\r\n"}, True),
        ({"a": "\0"}, {"a": "\0todo"}, {"a": "\0user"}, False),
        ({"a": "1"}, {"a": Path("b")}, {"a": "user"}, False),
        ({}, {"a": "todo"}, {"a/b": "user"}, False),
    ],
)
def test_no_repeat_of_a_merge_overwrites_the_user(checkouts, workspace, base, ours, theirs, markers):
    put(workspace, base)
    folder = put(checkouts.open("t", everything), ours)
    before = contents(put(workspace, theirs))
    for _ in range(3):
        assert checkouts.merge("t", everything).conflicts == ["a"]
        assert contents(workspace) == before
    assert str(contents(folder)["a"]).count("<<<<<<<") == markers


def test_what_is_dropped(run_dir, workspace):
    before = contents(put(workspace, {"hr/pay": "secret", ".gitignore": ".env", ".env": "key", "a": "1", "b": "1"}))
    checkouts = Checkouts(run_dir, workspace, [str(workspace / "home")])
    folder = checkouts.open("t", not_hr)
    put(folder, {"hr/pay": "2", ".gitignore": "", ".env": "2", "home/x": "2", "a": "2", "b": None, ".GIT/config": "2"})
    git(folder, "init")
    merged = checkouts.merge("t", lambda path: path not in ("b", ".gitignore"))
    assert merged == Merged([], [".env", ".gitignore", "b", "home/x", "hr/pay"], ["a"])
    assert contents(workspace) == before | {"a": "2"}
    assert "hr/pay" in Checkouts(run_dir, workspace).merge("t", everything).conflicts
    assert contents(folder)["hr/pay"] == contents(folder)[".env"] == "2"


def test_hidden_files_survive_their_folder_and_new_ignore_rules(checkouts, workspace):
    put(workspace, {"hr/pay": "secret", "src/a": "1"})
    folder = put(checkouts.open("t", not_hr), {"hr": "a file", ".gitignore": "src/"})
    assert checkouts.merge("t", everything).conflicts == ["hr"]
    put(folder, {"hr": None})
    assert checkouts.merge("t", everything).merged == [".gitignore"]
    assert contents(workspace) == {"hr/pay": "secret", "src/a": "1", ".gitignore": "src/"}


def test_nothing_passes_through_a_symlink(checkouts, workspace, tmp_path):
    outside = put(tmp_path / "outside", {"a": "outside"})
    put(workspace, {"out": outside, "dir/a": "1"})
    folder = checkouts.open("t", everything)
    shutil.rmtree(folder / "dir")
    put(folder, {"out": None, "out/a": "todo", "dir": outside})
    assert checkouts.merge("t", lambda path: path != "out").conflicts == ["out/a"]
    assert checkouts.merge("t", everything).conflicts == []
    assert contents(workspace) == {"out/a": "todo", "dir": outside}
    assert contents(outside) == {"a": "outside"}


def test_large_files_go_both_ways(checkouts, workspace):
    big = "x" * (MAX_FILE + 1)
    put(workspace, {"in": big})
    folder = checkouts.open("t", everything)
    shutil.copy(folder / "in", folder / "out")
    assert checkouts.merge("t", everything).merged == ["out"]
    assert contents(workspace) == {"in": big, "out": big}


def test_many_todos_edit_one_file_at_once(checkouts, workspace):
    put(workspace, {"a": LINES})
    numbers = range(0, 40, 4)
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda n: put(checkouts.open(str(n), everything), {"a": edited(n)}), numbers))
        assert all(done.merged == ["a"] for done in pool.map(lambda n: checkouts.merge(str(n), everything), numbers))
    assert contents(workspace) == {"a": edited(*numbers)}


def before_rename(monkeypatch, number, action):
    """Every write ends in a rename, so these are the points between which a kill can make a difference."""
    replace, count = os.replace, itertools.count()

    def interrupted(*arguments, **options):
        if next(count) == number:
            action()
        replace(*arguments, **options)

    monkeypatch.setattr(os, "replace", interrupted)


@pytest.mark.parametrize("conflict", [False, True])
def test_a_merge_that_is_cut_off_anywhere_ends_the_same(tmp_path, monkeypatch, conflict):
    def kill():
        raise KeyboardInterrupt

    outcomes = []
    for point in itertools.count():
        run_dir, workspace = tmp_path / f"run{point}", put(tmp_path / str(point), {"a": LINES, "b": "1\n", "c": "1"})
        checkouts = Checkouts(run_dir, workspace)
        folder = put(checkouts.open("t", everything), {"a": edited(1), "b": "todo\n", "c": None, "d/e": "2"})
        put(workspace, {"a": edited(30), "b": "user\n" if conflict else "1\n", "f": "3"})
        with monkeypatch.context() as patch:
            before_rename(patch, point, kill)
            try:
                uncut = checkouts.merge("t", everything), contents(workspace), contents(folder)
                break
            except KeyboardInterrupt:
                pass
        resumed = Checkouts(run_dir, workspace)
        resumed.open("t", everything)
        outcomes.append((resumed.merge("t", everything), contents(workspace), contents(folder)))
    assert point >= 5 and outcomes == [uncut] * point


def test_a_write_that_fails_takes_the_others_back(checkouts, workspace, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(put(workspace, dict.fromkeys("abc", "1")))
    put(checkouts.open("t", everything), dict.fromkeys("abc", "2"))
    before_rename(monkeypatch, 2, full)
    with pytest.raises(MobulaError, match="No space"):
        checkouts.merge("t", everything)
    assert contents(workspace) == before
    assert checkouts.merge("t", everything).merged == ["a", "b", "c"]


def test_the_user_writes_in_the_middle_of_a_merge(checkouts, workspace, monkeypatch):
    put(workspace, dict.fromkeys("abc", "1"))
    put(checkouts.open("t", everything), dict.fromkeys("abc", "2"))
    before_rename(monkeypatch, 1, lambda: put(workspace, {"c": "user"}))
    assert checkouts.merge("t", everything).conflicts == ["c"]
    assert contents(workspace) == {"a": "1", "b": "1", "c": "user"}


def test_a_recorded_merge_is_not_taken_back_after_a_kill(checkouts, run_dir, workspace, monkeypatch):
    def kill(path):
        raise KeyboardInterrupt

    put(checkouts.open("t", everything), {"a": "todo", "b": "todo"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "unlink", kill)
        checkouts.merge("t", everything)
    put(workspace, {"b": "user"})
    assert Checkouts(run_dir, workspace).merge("t", everything).merged == ["a", "b"]
    assert contents(workspace) == {"a": "todo", "b": "user"}
