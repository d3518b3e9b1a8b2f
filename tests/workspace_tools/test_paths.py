import itertools
import random
import subprocess

import pytest
from support.workspace import CONFIDENTIAL, FILES, INTERNAL, PUBLIC, RESTRICTED, Bench

from mobula.policies.errors import InputError
from mobula.policies.levels import Level
from mobula.policies.paths import PathLabels, escape, overlap, owns

NAMES = ["a", "b", "a.py", "b.md"]
PATHS = ["/".join(names) for depth in (1, 2, 3) for names in itertools.product(NAMES, repeat=depth)]


def random_pattern(rng):
    parts = rng.choices([*NAMES, "*", "**", "*.py", "a*", "?", "[!a]*"], k=rng.randint(1, 3))
    return rng.choice(["", "", "/"]) + "/".join(parts) + rng.choice(["", "", "/"])


@pytest.mark.parametrize(
    ("path", "level"),
    [
        ("src/a.py", INTERNAL),
        ("hr/pay.txt", CONFIDENTIAL),
        ("HR/pay.txt", CONFIDENTIAL),
        ("hr/line\nbreak/x", CONFIDENTIAL),
        ("hr/open/a", PUBLIC),
        ("hr/OPEN/a", CONFIDENTIAL),
        ("SITE/a", INTERNAL),
        ("cafe\u0301/menu", CONFIDENTIAL),
        ("site/.env", RESTRICTED),
        ("site/credentials.json", RESTRICTED),
        ("a/.ENV.local", RESTRICTED),
        ("a/.ssh/config", RESTRICTED),
        (".env.example", INTERNAL),
        (".env/bin/python", INTERNAL),
        ("tests/key.pem", INTERNAL),
        ("fixtures/a.key", INTERNAL),
    ],
)
def test_levels(path, level):
    paths = {"hr/**": CONFIDENTIAL, "hr/open/": PUBLIC, "site": PUBLIC, "caf\u00e9/": CONFIDENTIAL, "*.json": PUBLIC}
    assert PathLabels(paths | {"/tests/key.pem": INTERNAL, "fixtures/*.key": INTERNAL}).file(path) is level


def test_names_have_their_folders_level():
    labels = PathLabels({"hr/**": CONFIDENTIAL, "docs/api/**": PUBLIC, "*.md": PUBLIC})
    assert [labels.folder(rel) for rel in ("", "hr", "hr/a", "docs/api")] == [INTERNAL, *[CONFIDENTIAL] * 2, PUBLIC]
    assert [labels.name(rel) for rel in ("hr/a.md", ".env", "docs/api/a")] == [CONFIDENTIAL, INTERNAL, PUBLIC]
    assert PathLabels({"**": PUBLIC}).folder("") is PUBLIC


@pytest.mark.parametrize("pattern", ["", " ", "!a", "../a", "~/a", "hr\\pay", "a\\", "a[b", "*.{a,b}"])
def test_a_pattern_that_would_label_nothing_is_an_error(pattern):
    with pytest.raises(InputError, match=r"policy\.paths"):
        PathLabels({pattern: CONFIDENTIAL})


def test_patterns_match_as_in_git(tmp_path):
    rng = random.Random(1)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    for pattern in (random_pattern(rng) for _ in range(150)):
        (tmp_path / ".gitignore").write_text(pattern)
        ask = ["git", "-C", tmp_path, "check-ignore", "--stdin"]
        by_git = subprocess.run(ask, input="\n".join(PATHS), capture_output=True, text=True).stdout.split()
        labels = PathLabels({pattern: CONFIDENTIAL})
        assert [path for path in PATHS if labels.file(path) is CONFIDENTIAL] == by_git, pattern


def test_case_never_lowers_and_every_way_down_is_known():
    rng = random.Random(2)
    for _ in range(300):
        labels = PathLabels({random_pattern(rng): rng.choice(list(Level)) for _ in range(3)})
        for path in PATHS:
            assert labels.file(path.upper()) >= min(labels.file(path), labels.file("X/" * path.count("/") + "X"))
            top, level = path.split("/")[0], labels.folder("")
            if labels.file(path) < level:
                ways = labels.ways_down("", level)
                assert ways is None or top in ways


def test_ownership():
    assert owns(["src"], "src/a/b.py") and owns(["./src/*.py"], "src/a.py") and owns(["."], "a")
    assert not owns(["a.py"], "src/a.py") and not owns(["src"], "src2/a") and not owns([], "a")
    assert not overlap(["a/**"], ["b/**"]) and not overlap(["a/*.py"], ["a/*.md"])


def test_overlap_misses_no_shared_file():
    rng = random.Random(3)
    owned = {pattern: {p for p in PATHS if owns([pattern], p)} for pattern in (random_pattern(rng) for _ in range(150))}
    for a, b in itertools.product(owned, repeat=2):
        assert overlap([a], [b]) or not owned[a] & owned[b], (a, b)


@pytest.mark.parametrize("name", ["app/[id]/x", "a*", "what?", "back\\slash", "!x", "{a,b}", "end ", "**", "~/a"])
def test_escape(name):
    assert owns([escape(name)], name) and not owns([escape(name)], "app/i/x") and not owns([escape(name)], "ab")
    assert PathLabels({escape(name): PUBLIC}).file(name) is PUBLIC


def test_matches_and_hidden_tracked(tmp_path):
    bench = Bench(tmp_path, FILES | {"state/x": ""}, hidden=["state"])
    assert bench.workspace.hidden_tracked() == []
    bench.commit()
    matches = bench.workspace.matches
    assert matches("*", INTERNAL) == [("hr", INTERNAL), ("notes.txt", INTERNAL), ("site", PUBLIC)]
    assert matches("**/*.{txt,html}", INTERNAL) == [("notes.txt", INTERNAL), ("site/index.html", PUBLIC)]
    assert matches(f"{tmp_path}/h?/*", CONFIDENTIAL) == [("hr/pay.txt", CONFIDENTIAL)]
    assert matches(".*", INTERNAL) == [(".env", RESTRICTED)]
    with pytest.raises(InputError, match="outside the workspace"):
        matches("../*", INTERNAL)
    assert bench.workspace.hidden_tracked() == [".env"]
