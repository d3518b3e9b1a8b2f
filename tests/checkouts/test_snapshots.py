import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support.folders import ODD, contents, git, put

from mobula.policies.errors import MobulaError
from mobula.runtime.workspace.folder import MAX_FILE
from mobula.runtime.workspace.snapshots import Snapshots, Undone


@pytest.fixture
def snapshots(run_dir, workspace):
    return Snapshots(run_dir, workspace)


def stretch(snapshots, workspace, files):
    snapshots.begin()
    put(workspace, files)
    snapshots.end()


def test_the_diff_applies_and_undo_takes_it_back(snapshots, workspace, tmp_path):
    before = {"a": "one\n", "gone/b": "two\n", "same": "three\n"}
    copy = shutil.copytree(put(workspace, before), tmp_path / "copy")
    assert (snapshots.diff(), snapshots.undo()) == ("", Undone([], []))
    stretch(snapshots, workspace, {"a": "1\n", "gone/b": None, "new/deep/c": "4\n"})
    git(copy, "apply", input=snapshots.diff().encode())
    assert contents(copy) == contents(workspace)
    assert snapshots.undo() == Undone(["a", "gone/b", "new/deep/c"], [])
    assert contents(workspace) == before and not (workspace / "new").exists()
    assert (snapshots.diff(), snapshots.undo()) == ("", Undone([], []))


def test_names_bytes_and_modes_come_back_exactly(snapshots, workspace):
    put(workspace, ODD)
    (workspace / "binary").chmod(0o750)
    (workspace / "empty").chmod(0o600)
    stretch(snapshots, workspace, dict.fromkeys(ODD.keys() - {"empty"}, "changed\n") | {"binary": None})
    snapshots.begin()
    (workspace / "empty").chmod(0o644)
    diff = snapshots.diff().encode()
    assert b"-one\r\n" in diff and b"Mode changed from 600 to 644: empty" in diff and b"-short name" in diff
    assert "latin-\\xe9" in snapshots.undo().restored
    assert contents(workspace) == ODD
    assert [(workspace / name).stat().st_mode & 0o777 for name in ("binary", "empty")] == [0o750, 0o600]


def test_repositories_are_covered_but_never_touched_or_obeyed(snapshots, workspace, tmp_path, monkeypatch):
    put(workspace, {**ODD, ".gitignore": "*.lock\n", "kept.lock": "1\n", "inner/a": "1\n", "inner/.gitignore": "b\n"})
    git(workspace, "init")
    git(workspace, "add", "-f", "kept.lock", "crlf.txt")
    git(workspace, "commit", "-m", "Start")
    git(workspace / "inner", "init")
    spy = f"touch {tmp_path}/ran"
    config = f"[core]\nfsmonitor={spy}\nautocrlf=true\n[filter 'spy']\nclean={spy}\n[diff]\nexternal={spy}\n"
    put(workspace, {".git/config": config.replace("'", '"'), ".git/info/exclude": "mine\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(workspace / ".git/config"))
    monkeypatch.setenv("GIT_DIR", str(workspace / ".git"))
    before = contents(workspace)
    stretch(snapshots, workspace, dict.fromkeys(["kept.lock", "crlf.txt", "inner/a", "inner/b", "mine"], "2\n"))
    assert "inner/a" in snapshots.diff()
    assert snapshots.undo() == Undone(["crlf.txt", "inner/a", "kept.lock"], [])
    assert contents(workspace) == before | {"inner/b": "2\n", "mine": "2\n"}
    assert not (tmp_path / "ran").exists()


def test_what_the_user_changes_is_not_the_runs(snapshots, workspace):
    put(workspace, dict.fromkeys("abcd", "0\n"))
    stretch(snapshots, workspace, dict.fromkeys("abc", "run\n"))
    put(workspace, {"b": "user\n", "d": "user\n"})
    stretch(snapshots, workspace, dict.fromkeys("ab", "again\n"))
    put(workspace, {"c": "user\n"})
    assert "+user" not in snapshots.diff() and "-user\n+again" in snapshots.diff()
    assert snapshots.undo() == Undone(["a", "b"], ["b", "c"])
    assert snapshots.undo() == Undone([], ["b", "c"])
    assert contents(workspace) == {"a": "0\n", "b": "user\n", "c": "user\n", "d": "user\n"}


def test_an_open_stretch_outlives_its_process(snapshots, run_dir, workspace):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: snapshots.begin(), range(4)))
    put(workspace, {"a": "1\n"})
    resumed = Snapshots(run_dir, workspace)
    resumed.begin()
    put(workspace, {"b": "2\n"})
    assert "+1" in resumed.diff()
    assert resumed.undo().restored == ["a", "b"]


def test_new_ignore_rules_neither_delete_nor_create_files(snapshots, workspace):
    before = {".gitignore": ".env\nvenv/\n*.log\n", ".env": "key", "venv/a/b": "1", "logs/a.log": "2", "src/a": "3"}
    put(workspace, before)
    stretch(snapshots, workspace, {".gitignore": "src/\n", "logs/notes": "new"})
    assert snapshots.undo() == Undone([".gitignore", "logs/notes"], [])
    assert contents(workspace) == before


def test_hidden_and_large_files(workspace):
    put(workspace, {"home [1]/other": "1", "big": "x" * (MAX_FILE + 1)})
    snapshots = Snapshots(workspace / "state/run", workspace, [str(workspace / "home [1]")])
    stretch(snapshots, workspace, {"home [1]/other": "2", "big": "small", "a/__pycache__/a.pyc": "3"})
    assert snapshots.diff() == "Too large or unreadable, and changed: big\n"
    assert snapshots.undo() == Undone([], ["big"])


def test_an_edit_that_keeps_size_and_time_is_seen(snapshots, workspace):
    os.utime(put(workspace, {"a": "1"}) / "a", (0, 0))
    snapshots.begin()
    os.utime(put(workspace, {"a": "2"}) / "a", (0, 0))
    assert snapshots.undo().restored == ["a"]


def test_undo_goes_through_no_symlink(snapshots, workspace, tmp_path):
    outside = put(tmp_path / "outside", {"new": "run"})
    put(workspace, {"dir/old": "1"})
    stretch(snapshots, workspace, {"dir/old": None, "dir/new": "run"})
    shutil.rmtree(workspace / "dir")
    put(workspace, {"dir": outside})
    assert snapshots.undo().left == ["dir/old"]
    assert contents(outside) == {"new": "run"}


@pytest.mark.parametrize("seed", range(8))
def test_any_stretches_can_be_undone(snapshots, workspace, seed):
    rng = random.Random(seed)

    def scramble():
        for _ in range(12):
            name = "/".join(rng.choices("ab", k=rng.randint(1, 3)))
            shutil.rmtree(workspace / name, ignore_errors=True)
            with suppress(OSError):
                put(workspace, {name: rng.choice([None, "1", "2", Path("nowhere")])})

    scramble()
    before = contents(workspace)
    for _ in range(3):
        snapshots.begin()
        scramble()
        snapshots.end()
    assert bool(snapshots.diff()) == (contents(workspace) != before)
    assert snapshots.undo().left == []
    assert contents(workspace) == before


def test_without_git_the_error_gives_the_remedy(snapshots, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MobulaError, match="apt install git"):
        snapshots.begin()
