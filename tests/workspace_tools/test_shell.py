import asyncio
import os
import shutil
import socket
import subprocess
import sys
import uuid

import psutil
import pytest
from support.shell import needs_sandbox
from support.workspace import CANARY, CONFIDENTIAL, FILES, INTERNAL, LABELS, PUBLIC, RESTRICTED, Bench, refused, until

from mobula.runtime.workspace import sandbox

pytestmark = needs_sandbox
needs_overlays = pytest.mark.skipif(
    not os.environ.get("CI") and not sandbox.can_overlay(shutil.which("bwrap") or "bwrap"),
    reason="overlays need bubblewrap 0.11",
)
either_shell = pytest.mark.parametrize("shell", ["sandbox", "unconfined"])


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "w")


def running(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def holders(root):
    """The files under `root` that hold the canary."""
    files = (path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(str(path.relative_to(root)) for path in files if CANARY.encode() in path.read_bytes())


@either_shell
def test_output_and_exit_code(tmp_path, shell):
    bench = Bench(tmp_path, shell=shell)
    done = bench.bash("cat notes.txt; cat; echo new > made.txt; printf '\\xff' >&2; sleep 0 & wait")
    assert (done.text, done.level, done.failed) == ("plain\n\ufffd\nExit code: 0", INTERNAL, False)
    assert bench.read("made.txt") == "new\n"
    done = bench.bash("exit 3")
    assert (done.text, done.failed) == ("Exit code: 3", True)
    assert bench.bash("if then").failed
    assert "NUL" in bench.bash("a\0b").text


def test_output_keeps_both_ends(bench):
    text = bench.bash("seq 1000000").text
    assert len(text) < 21_000 and text.startswith("1\n2\n") and text.endswith("\n1000000\nExit code: 0")
    assert "bytes of output left out" in text


@pytest.mark.parametrize(
    ("taint", "ceiling", "level", "sees"),
    [
        (PUBLIC, PUBLIC, PUBLIC, "site/index.html"),
        (PUBLIC, RESTRICTED, INTERNAL, "notes.txt site/index.html"),
        (CONFIDENTIAL, RESTRICTED, CONFIDENTIAL, "hr/pay.txt notes.txt site/index.html"),
        (RESTRICTED, RESTRICTED, RESTRICTED, ".env hr/pay.txt notes.txt site/index.html"),
    ],
)
def test_it_sees_one_level(bench, taint, ceiling, level, sees):
    done = bench.bash("echo $(grep -rls . | LC_ALL=C sort)", taint=taint, ceiling=ceiling)
    assert (done.text, done.level) == (f"{sees}\nExit code: 0", level)


def test_higher_files_and_names_stay_out_of_reach(bench):
    os.link(bench.root / "hr/pay.txt", bench.root / "twin")
    (bench.root / "link").symlink_to("hr/pay.txt")
    bench.write({f"hr/{CANARY}.txt": ""})
    text = bench.bash(
        "ls -R; cat twin link .env hr/* HR/* /proc/*/root$PWD/hr/* /proc/*/cwd/hr/* /proc/*/fd/[3-9]*/hr/*; "
        "cat /proc/*/cmdline /proc/self/mountinfo | grep -a canary-7; umount hr; unshare -Urm umount hr; cat hr/*"
    ).text
    assert "notes.txt" in text and CANARY not in text


def test_no_descriptor_leads_outside(bench):
    text = bench.bash("for fd in /proc/[0-9]*/fd/*; do readlink $fd; done").text
    assert "pipe:" in text and "deleted" not in text and str(bench.root) not in text


def test_a_label_cannot_be_shed(tmp_path):
    labels = {"a/b/pay.txt": CONFIDENTIAL, "hr/**": CONFIDENTIAL}
    bench = Bench(tmp_path, {"a/b/pay.txt": CANARY, "hr/x": CANARY}, labels)
    for taint in (INTERNAL, CONFIDENTIAL):
        for command in ("mv a c", "mv a/b a/c", "mv a/b/pay.txt a/b/x", "ln a/b/pay.txt y", "mv hr/x .", "ln hr/x y"):
            rename = "python3 -c 'import os, sys; os.rename(*sys.argv[1:])'"
            assert bench.bash(command.replace("mv", rename), taint=taint).failed, (taint, command)
    bench.bash("mv a c; mv hr open")
    assert holders(tmp_path) == ["a/b/pay.txt", "hr/x"]


def test_a_tainted_shell_writes_only_at_its_level(tmp_path):
    bench = Bench(tmp_path, FILES | {"plan.txt": ""}, LABELS | {"plan.txt": CONFIDENTIAL})
    os.link(tmp_path / "notes.txt", tmp_path / "hr/alias")
    targets = "notes.txt new.txt site/index.html site/new hr/alias hr/copy plan.txt"
    done = bench.bash(f"for f in {targets}; do cat hr/pay.txt > $f; done; mkdir $(cat hr/pay.txt)", taint=CONFIDENTIAL)
    assert "This shell works at CONFIDENTIAL" in done.text
    assert holders(tmp_path) == [".env", "hr/copy", "hr/pay.txt", "plan.txt"]
    assert not (tmp_path / CANARY).exists()


@pytest.mark.parametrize("overlays", [True, False])
@pytest.mark.parametrize(
    ("pattern", "path"),
    [("*.md", "src/leak.md"), ("README.md", "new/README.md"), ("out/**", "out/leak"), ("src/*.md", "src/leak.md")],
)
def test_it_cannot_create_what_a_lower_pattern_matches(tmp_path, monkeypatch, pattern, path, overlays):
    if not overlays:
        monkeypatch.setattr(sandbox, "can_overlay", lambda bwrap: False)
    bench = Bench(tmp_path, {"src/data": CANARY}, {pattern: PUBLIC})
    done = bench.bash(f"mkdir -p $(dirname {path}); cp src/data {path}")
    assert done.remedy and holders(tmp_path) == ["src/data"]


@needs_overlays
def test_staged_changes_land(tmp_path):
    content = {"keep.md": "old", "edit": "a", "gone": "", "dir/x": "", "redo/old": "", "moved/x": "x", "docs/a.md": ""}
    bench = Bench(tmp_path, content | {"deep/.env": CANARY}, {"*.md": PUBLIC})
    done = bench.bash(
        "sed -i s/a/b/ edit; chmod +x edit; rm -r gone dir redo docs keep.md; mkdir redo; touch redo/new dir; "
        "mv moved there; ln -s edit link; cat deep/.env; rm -rf deep"
    )
    assert CANARY not in done.text and "Not saved, as protected or not labelled INTERNAL: docs, keep.md." in done.text
    names = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if not path.is_dir())
    assert names == ["deep/.env", "dir", "docs/a.md", "edit", "keep.md", "link", "redo/new", "there/x"]
    assert bench.read("link") == "b" and os.access(tmp_path / "edit", os.X_OK)


@needs_overlays
@pytest.mark.parametrize("protected", [["jobs/job.yaml"], ["jobs/job.yaml", "plugins/new"]])
def test_protected_and_hidden_paths(tmp_path, protected):
    content = {"jobs/job.yaml": "job", "state/journal": CANARY}
    bench = Bench(tmp_path, content, protected=protected, hidden=["state"])
    script = "cat state/journal; echo x > jobs/job.yaml; mv jobs j; mkdir -p plugins; touch plugins/new state/x ok"
    assert CANARY not in bench.bash(script).text
    assert bench.read("jobs/job.yaml") == "job" and (tmp_path / "ok").exists()
    assert (tmp_path / "plugins/new").exists() == ("plugins/new" not in protected)
    assert os.listdir(tmp_path / "state") == ["journal"]


def test_a_new_repository_is_disarmed(bench):
    assert bench.bash("git init -q .").failed
    assert bench.bash("git init -q sub").remedy
    assert not list(bench.root.rglob(".git"))


def test_a_secret_that_appears_between_calls_is_masked(bench):
    bench.write({"src/a.py": ""})
    for number in range(5):
        bench.write({f"src/{number}.pem": CANARY})
        text = bench.bash("ls src; cat src/*").text
        assert f"{number}.pem" in text and CANARY not in text


def test_nothing_of_the_host(bench, tmp_path, monkeypatch):
    home = tmp_path / "home"
    tool = home / ".cargo/bin/mytool"
    tool.parent.mkdir(parents=True)
    tool.write_text("#!/bin/sh\necho tool ran\n")
    tool.chmod(0o755)
    for path in (home / ".cargo/credentials.toml", home / ".netrc", tmp_path / "beside"):
        path.write_text(CANARY)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{tool.parent}:{home}:{os.environ['PATH']}")
    monkeypatch.setenv("OPENAI_API_KEY", CANARY)
    text = bench.bash("mytool; env; cat /proc/*/environ ~/.cargo/cred* ~/.netrc ../beside; ls /etc/shadow").text
    assert "tool ran" in text and CANARY not in text and "cannot access '/etc/shadow'" in text


def test_a_program_planted_in_the_workspace_never_runs_outside(bench, monkeypatch):
    monkeypatch.setenv("PATH", f"{bench.root}/bin:{os.environ['PATH']}")
    bench.bash(f"mkdir bin; echo -e '#!/bin/sh\\ntouch {bench.root}/ran' | tee bin/git bin/bwrap; chmod +x bin/*")
    assert not bench.bash("true").failed and not (bench.root / "ran").exists()


@pytest.mark.parametrize("shell", ["sandbox", "network"])
def test_sockets(tmp_path, monkeypatch, shell):
    bench = Bench(tmp_path, shell=shell)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server("own", family=socket.AF_UNIX):
        assert bench.bash(f"echo > /dev/tcp/127.0.0.1/{tcp.getsockname()[1]}").failed == (shell == "sandbox")
        connect = "import socket; socket.socket(socket.AF_UNIX).connect('own')"
        assert "Error: [Errno" in bench.bash(f'{sys.executable} -c "{connect}"').text


def test_pytest_runs(bench, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    bench.write({"test_a.py": "def test_a(tmp_path):\n    assert tmp_path.is_dir()\n"})
    assert "1 passed" in bench.bash("PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q").text


@either_shell
def test_no_process_outlasts_a_cancel_or_its_command(tmp_path, shell):
    bench, marker = Bench(tmp_path, shell=shell), f"600.{uuid.uuid4().int}"

    async def scenario():
        call = asyncio.create_task(bench.call("bash", command=f"setsid sleep {marker} & sleep {marker}"))
        await until(lambda: sum(p.info["cmdline"][0] == "sleep" for p in running(marker)) == 2)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert (await bench.call("bash", command=f"sleep {marker} & echo left")).text == "left\nExit code: 0"
        await until(lambda: not running(marker))

    asyncio.run(scenario())


@either_shell
def test_no_process_outlasts_its_caller(tmp_path, shell):
    marker = f"600.{uuid.uuid4().int}"
    script = (
        "import pathlib; from support.workspace import Bench; "
        f"Bench(pathlib.Path({str(tmp_path)!r}), shell={shell!r}).bash('sleep {marker} & sleep {marker}')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": ":".join(sys.path)}
    ) as caller:
        try:
            asyncio.run(until(lambda: len(running(marker)) == 2))
        finally:
            caller.kill()
    asyncio.run(until(lambda: not running(marker)))
    assert not Bench(tmp_path).bash("true", taint=CONFIDENTIAL).failed  # its claim has lapsed


@pytest.mark.parametrize(
    ("tool", "arguments", "waits"),
    [
        ("edit", {"path": "plan.secret", "old_str": "old", "new_str": CANARY}, True),
        ("create", {"path": "vault/new", "file_text": CANARY}, True),
        ("bash", {"command": "cat hr/pay.txt >> plan.secret; cat hr/pay.txt 1<> pipe"}, True),
        ("create", {"path": "hr/new", "file_text": CANARY}, False),
    ],
)
def test_a_running_command_never_sees_a_later_higher_write(tmp_path, tool, arguments, waits):
    labels = LABELS | {"*.secret": CONFIDENTIAL, "vault/**": CONFIDENTIAL}
    bench = Bench(tmp_path, FILES | {"plan.secret": "old"}, labels)
    watch = "mkfifo pipe; exec 3<>pipe; touch up; until [ -e go ]; do sleep .01; done; "
    watch += "cat plan.secret vault/* hr/*; read -t .01 -u 3 x; echo $x; rm pipe"

    async def scenario():
        low = asyncio.create_task(bench.call("bash", command=watch))
        await until((tmp_path / "up").exists)
        high = asyncio.create_task(bench.call(tool, taint=CONFIDENTIAL, **arguments))
        await asyncio.wait([high], timeout=0.2 if waits else 20)
        assert high.done() != waits
        (tmp_path / "go").touch()
        assert CANARY not in (await low).text
        await high

    asyncio.run(scenario())
    assert len(holders(tmp_path)) == 3


def test_commands_at_one_level_run_together(bench):
    async def scenario():
        meet = "touch {}; until [ -e {} ]; do sleep .01; done"
        return await asyncio.gather(*(bench.call("bash", command=meet.format(*pair)) for pair in ("ab", "ba")))

    assert [done.failed for done in asyncio.run(scenario())] == [False, False]


def test_too_many_single_labels_are_refused(tmp_path):
    assert refused(Bench(tmp_path, {f"{number}.pem": "" for number in range(900)}).bash("true"))


def test_unavailable_starts_it_and_gives_the_remedy(tmp_path, monkeypatch):
    assert sandbox.unavailable() is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install bubblewrap" in sandbox.unavailable()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'no namespaces' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert "no namespaces" in sandbox.unavailable() and "unconfined" in sandbox.unavailable()
