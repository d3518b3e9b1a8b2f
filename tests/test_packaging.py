"""An installed mobula works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import write_job
from support.provider import call
from support.scripts import echo, steps, todo

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_fleet(tmp_path, provider, source):
    copy, site, job = tmp_path / "copy", tmp_path / "site-packages", tmp_path / "job"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    if source == "wheel":  # by way of an sdist, as `build` does
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", copy)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        run(
            "sh",
            "-c",
            "git init -q && git add . && git -c user.name=t -c user.email=t@t.invalid commit -qm all",
            cwd=copy,
        )
        package = f"git+file://{copy}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    shutil.rmtree(copy)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "mobula"}
    assert (site / "mobula/web/index.html").exists()

    job.mkdir()
    (job / "where.py").write_text(
        "def where() -> str:\n    import mobula.runtime\n    return mobula.runtime.__file__\n"
    )
    provider.script = steps(call("where"), echo)
    path = write_job(job, provider, tools=["where:where"], fleet={"todos": [todo("a")]})
    output = run(site / "bin/mobula", "run", path, cwd=job, env=os.environ | {"PYTHONPATH": str(site)})
    assert output == f"{site}/mobula/runtime/__init__.py\n"
