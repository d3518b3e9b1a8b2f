import os

import pytest
from support.workspace import CANARY, CONFIDENTIAL, INTERNAL, PUBLIC, RESTRICTED, Bench, refused

from mobula.runtime.tools import search


@pytest.mark.parametrize(
    ("taint", "ceiling", "level", "files"),
    [
        (PUBLIC, PUBLIC, PUBLIC, ["site/index.html"]),
        (PUBLIC, RESTRICTED, INTERNAL, ["notes.txt", "site/index.html"]),
        (CONFIDENTIAL, RESTRICTED, CONFIDENTIAL, ["notes.txt", "hr/pay.txt", "site/index.html"]),
    ],
)
def test_they_see_one_level(tmp_path, taint, ceiling, level, files):
    bench = Bench(tmp_path)
    for tool, pattern in (("glob", "**/*"), ("grep", ".")):
        found = bench(tool, pattern=pattern, taint=taint, ceiling=ceiling)
        assert (found.text.split(), found.level) == (files, level)


def test_higher_names_and_links_reveal_nothing(tmp_path):
    bench = Bench(tmp_path, {f"hr/{CANARY}.md": "x", "hr/pay": CANARY}, {"hr/": CONFIDENTIAL, "*.md": PUBLIC})
    os.link(tmp_path / "hr/pay", tmp_path / "twin")
    (tmp_path / "link").symlink_to("hr")
    assert bench("glob", pattern="*").text.split() == ["link", "twin"]
    assert "No matches" in bench("grep", pattern=".").text
    for paths in ("hr", "link", ["hr/nothing"], ".."):
        assert refused(bench("glob", pattern="*", paths=paths, ceiling=CONFIDENTIAL))


def test_gitignore_and_filters(tmp_path):
    content = dict.fromkeys(["a.py", "a.log", "keep.log", "build/b.py", "src/c.ts", "src/gen.py", ".git/x"], "hit")
    ignores = {".gitignore": "\ufeff*.log\r\n!keep.log\r\nbuild/\r\n", "src/.gitignore": "/gen.py"}
    bench = Bench(tmp_path, content | ignores | {"binary": b"hit\0"})

    def grep(**arguments):
        return bench("grep", pattern="hit", **arguments).text.split()

    assert grep() == ["a.py", "keep.log", "src/c.ts"]
    assert grep(glob="*.{py,ts}") == grep(glob="!*.log") == ["a.py", "src/c.ts"]
    assert grep(type="python") == ["a.py"]
    assert grep(paths=["build", "a.log"]) == ["build/b.py", "a.log"]
    assert bench("glob", pattern="build/*.py").text == "build/b.py"
    assert bench("glob", pattern=f"{tmp_path}/src/*.ts").text == "src/c.ts"


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ({"pattern": "^one$"}, ["f:1:one"]),
        ({"pattern": "TWO", "-i": True, "-n": False}, ["f:two"]),
        ({"pattern": "one|five", "-C": 1}, ["f:1:one", "f-2-two", "--", "f-4-four", "f:5:five"]),
        ({"pattern": "^$"}, ["f:3:"]),
        ({"pattern": r"one\s+two|four"}, ["f:4:four"]),
        ({"pattern": "one.two", "multiline": True}, ["f:1:one", "f:2:two"]),
        ({"pattern": "o", "output_mode": "count"}, ["f:3"]),
        ({"pattern": "o", "head_limit": 1}, ["f:1:one", "[There is more. Narrow the pattern or the paths.]"]),
    ],
)
def test_grep_output(tmp_path, arguments, lines):
    bench = Bench(tmp_path, {"f": "\ufeffone\r\ntwo\r\n\r\nfour\r\nfive\r\n"})
    assert bench("grep", **{"output_mode": "content"} | arguments).text.splitlines() == lines


def test_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MATCH_SECONDS", 0.2)
    bench = Bench(tmp_path, {"slow": "a" * 100 + "!", "many": "line\n" * 50_000, os.fsdecode(b"caf\xe9"): ""})
    assert "too long" in bench("grep", pattern="(a|aa)+$").text
    assert "too large" in bench("grep", pattern="((a{999}){999}){999}").text
    assert "no regular expression" in bench("grep", pattern="f(").text
    assert len(bench("grep", pattern="line", output_mode="content").text) < 20_200
    assert bench("glob", pattern="caf*").text == "caf?"
    assert "braces" in bench("glob", pattern="{a,b}" * 30).text
