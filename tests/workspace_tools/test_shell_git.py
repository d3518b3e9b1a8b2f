import shutil

import pytest
from support.shell import needs_sandbox
from support.workspace import CANARY, CONFIDENTIAL, FILES, PUBLIC, Bench

from mobula.runtime.workspace import gitview

pytestmark = needs_sandbox
EVERYTHING = "git cat-file --batch-all-objects --batch; git log --all -p; git ls-files; cat .git/config .git/index"


def test_status_diff_and_log(tmp_path):
    bench = Bench(tmp_path, {"a": "1\n", "b": "1\n"})
    bench.commit("the first")
    bench.write({"b": "2\n"})
    bench.git("add", "b")
    text = bench.bash("echo 2 > a; touch c; git status -sb; git diff; git diff --cached; git log --format=%s").text
    assert text.startswith("## trunk\n M a\nM  b\n?? c\n") and text.count("+2") == 2 and "the first" in text
    assert bench.bash("git commit -am x || echo x > .git/config").failed
    bench.commit("the second")
    assert bench.bash("git status -s; git log --format=%s").text == "the second\nthe first\nExit code: 0"


def test_higher_files_in_history_are_left_out(tmp_path):
    bench = Bench(tmp_path)
    bench.commit()
    assert bench.bash("echo more >> notes.txt; git status -s").text == " M notes.txt\nExit code: 0"
    text = bench.bash(EVERYTHING).text
    assert "plain" in text and CANARY not in text and "pay.txt" not in text
    assert CANARY in bench.bash("git show HEAD:hr/pay.txt", taint=CONFIDENTIAL).text
    text = bench.bash(f"git status -s; {EVERYTHING}", ceiling=PUBLIC).text
    assert "hello" in text and "notes" not in text and "trunk" not in text


@pytest.mark.parametrize("how", ["deleted", "unstaged", "stashed", "long ago"])
def test_what_git_merely_remembers_is_left_out(tmp_path, monkeypatch, how):
    monkeypatch.setattr(gitview, "MAX_COMMITS", 2)
    bench = Bench(tmp_path, {"a": "plain"})
    bench.commit()
    bench.git("remote", "add", "origin", f"https://{CANARY}@example.com/x")
    bench.write({"hr/pay.txt": CANARY})
    bench.git("add", "hr")
    if how in ("unstaged", "stashed"):
        bench.git("reset" if how == "unstaged" else "stash")
    else:
        bench.commit()
        shutil.rmtree(tmp_path / "hr")
        bench.commit()
        for _ in range(2 if how == "long ago" else 0):
            bench.git("commit", "--allow-empty", "-m", "later")
    text = bench.bash(f"git fsck && echo sound; {EVERYTHING}").text
    assert "sound" in text and "plain" in text and CANARY not in text
    assert ("later" in text) == (how == "long ago")


def test_a_subfolder_a_linked_worktree_and_a_repository_with_no_commit(tmp_path):
    outer = Bench(tmp_path / "outer", {"other": CANARY, "sub/a": "1\n"})
    outer.commit()
    outer.git("worktree", "add", str(tmp_path / "linked"))
    text = Bench(tmp_path / "outer/sub", {"a": "2\n"}).bash(f"git status -s; {EVERYTHING}").text
    assert text.startswith(" M a\n") and CANARY not in text
    assert Bench(tmp_path / "linked", {"sub/a": "2\n"}).bash("git status -s").text == " M sub/a\nExit code: 0"
    fresh = Bench(tmp_path / "fresh", {"a": ""})
    fresh.git("init")
    assert fresh.bash("git status -s").text == "?? a\nExit code: 0"


def test_a_checkout_stands_at_the_workspace_path(tmp_path):
    tracked = {".gitignore": "node_modules/\n", "notes.txt": "plain\n"}
    ignored = {
        "node_modules/m.js": "module\n",
        "node_modules/x/.env": CANARY,
        ".venv/.gitignore": "*",
        ".venv/p": "p\n",
    }
    bench = Bench(tmp_path / "w", FILES | tracked | ignored, hidden=[tmp_path / "home"])
    bench.commit()
    (tmp_path / "home").mkdir()
    checkout = Bench(tmp_path / "home/checkout", tracked | {"site/index.html": "hello\n"})
    script = f"echo new > {bench.root}/notes.txt; cat node_modules/m.js .venv/p; git status -s"
    assert bench.bash(script, checkout=checkout.root).text == "module\np\n M notes.txt\nExit code: 0"
    assert (checkout.read("notes.txt"), bench.read("notes.txt")) == ("new\n", "plain\n")
    text = bench.bash(f"cat node_modules/x/.env; touch node_modules/y; {EVERYTHING}", checkout=checkout.root).text
    assert CANARY not in text and "Read-only file system" in text
    assert not (checkout.root / ".git").exists()
