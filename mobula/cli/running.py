"""The commands that run work."""

import os
import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec
from msgspec.structs import replace

from mobula.api.handles import FleetHandle, Handle
from mobula.api.session import INTERRUPTED, Session, reopen
from mobula.cli import results
from mobula.cli.progress import Progress
from mobula.cli.terminal import say, show, show_json
from mobula.policies.errors import InputError
from mobula.runtime import spec
from mobula.runtime.grants import as_models
from mobula.runtime.jobfile import JobFile
from mobula.runtime.owner.setup import Code, Setup, anchored
from mobula.runtime.parsing import parse
from mobula.runtime.processes import stop_signals
from mobula.runtime.store import RunFolder
from mobula.runtime.views.result import Result, read_result


def run(args: Namespace) -> int:
    file = JobFile(args.file)
    return _start(args, file.job, file)


def fleet(args: Namespace) -> int:
    return _start(args, parse({"fleet": {"prompt": args.prompt}}, spec.Job))


def ask(args: Namespace) -> int:
    return _start(args, parse({"prompt": args.prompt}, spec.Job), plan=args.plan)


def resume(args: Namespace) -> int:
    progress = Progress()
    handle = reopen(args.id, progress.code(), _limits(args), args.address)
    return _follow(args, handle.session, progress, handle.go_on)


def retry(args: Namespace) -> int:
    progress, file = Progress(), JobFile(args.file) if args.file else None
    handle = reopen(args.id, progress.code(), _limits(args), args.address)
    if not isinstance(handle, FleetHandle):
        raise InputError(f"The run {args.id} is no fleet, so it has no todos to retry. Try `mobula resume {args.id}`.")
    if file and not file.job.fleet:
        raise InputError(f"{args.file} has no `fleet`, so it corrects no todo.")

    def start() -> Handle:
        with _located(file):
            return handle.retry(file.job.fleet.todos if file and file.job.fleet else ())

    return _follow(args, handle.session, progress, start)


def setup_of(args: Namespace, job: spec.Job, file: JobFile | None, code: Code, **options: Any) -> Setup:
    """A job's configuration, as the command's options change it."""
    fields = {name: getattr(job, name) for name in spec.Config.__struct_fields__}
    if limits := _limits(args):
        fields["limits"] = parse({"limits": msgspec.to_builtins(job.limits) | limits}, spec.Config).limits
    config = replace(spec.Config(**fields), plugin_dirs=[*job.plugin_dirs, *map(os.path.abspath, args.plugin_dir)])
    if args.model:
        config.model = list(
            anchored(list(as_models(args.model, as_models(job.model) if job.model else ())), os.getcwd())
        )
    folder, protected = (str(file.path.parent), [str(file.path)]) if file else (os.getcwd(), [])
    with _located(file):
        return Setup(config, folder, code, protected=protected, **options)


def _located(file: JobFile | None) -> AbstractContextManager[None]:
    return file.located() if file else nullcontext()


def _limits(args: Namespace) -> dict[str, str | None]:
    limits: dict[str, str | None] = {}
    for pair in getattr(args, "limit", ()):
        key, equals, value = pair.partition("=")
        if not equals or not value:
            raise InputError(f"--limit takes KEY=VALUE, such as max_model_calls=500, and not {pair!r}.")
        limits[key.strip().lower()] = None if value.strip().lower() in ("none", "null") else value
    return limits


def _start(args: Namespace, job: spec.Job, file: JobFile | None = None, plan: bool = False) -> int:
    progress, folder = Progress(), RunFolder.fresh(args.run_id)
    session = Session.of(setup_of(args, job, file, progress.code()), folder, args.address)

    def start() -> Handle:
        with _located(file):
            return session.start(job, plan=plan)

    return _follow(args, session, progress, start)


def _follow(args: Namespace, session: Session, progress: Progress, start: Callable[[], Handle]) -> int:
    """Show the run until it ends, and print its result. The first interrupt pauses it; a second ends at once."""
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    interrupted = False
    result: Result
    try:
        with progress.showing(session), session:
            result = start().wait()
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        session.close(INTERRUPTED)
        folder = RunFolder.named(session.run_id)
        if not folder.journal.exists():
            return 130
        result, interrupted = read_result(folder), True
    if args.json:
        show_json(result)
    elif result.output:
        show(result.output)
    for line in (results.summary(result), *progress.unsaid(results.advice(result))):
        say(line)
    return 130 if interrupted else 0 if result.status == "completed" else 1
