"""Running the `mobula` command as a user does."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import psutil
import yaml
from support.scripts import wait_for

MOBULA = str(Path(sys.executable).with_name("mobula"))


def mobula(*args, **options):
    return subprocess.run(
        [MOBULA, *map(str, args)], capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )


def status(run_id):
    return json.loads(mobula("status", run_id, "--json").stdout)


def write_job(folder, provider, **job):
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump({"model": provider.model} | job))
    return path


@contextlib.contextmanager
def launched(*args, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([MOBULA, *map(str, args)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


def titled(processes, *prefixes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * " ".join(process.cmdline()).startswith(prefixes)
    return found


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not alive(processes))
