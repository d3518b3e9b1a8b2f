"""The commands that run work."""

import signal
from argparse import Namespace
from collections.abc import Callable

from mobula.api.handles import FleetHandle, Handle
from mobula.api.session import INTERRUPTED, Session, reopen
from mobula.cli import results
from mobula.cli.options import limits_of, located, setup_of
from mobula.cli.progress import Progress
from mobula.cli.terminal import say, show, show_json
from mobula.policies.errors import InputError
from mobula.runtime import spec
from mobula.runtime.jobfile import JobFile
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
    handle = reopen(args.id, progress.code(), limits_of(args), args.address)
    return _follow(args, handle.session, progress, handle.go_on)


def retry(args: Namespace) -> int:
    progress, file = Progress(), JobFile(args.file) if args.file else None
    handle = reopen(args.id, progress.code(), limits_of(args), args.address)
    if not isinstance(handle, FleetHandle):
        raise InputError(f"The run {args.id} is no fleet, so it has no todos to retry. Try `mobula resume {args.id}`.")
    if file and not file.job.fleet:
        raise InputError(f"{args.file} has no `fleet`, so it corrects no todo.")

    def start() -> Handle:
        with located(file):
            return handle.retry(file.job.fleet.todos if file and file.job.fleet else ())

    return _follow(args, handle.session, progress, start)


def _start(args: Namespace, job: spec.Job, file: JobFile | None = None, plan: bool = False) -> int:
    progress, folder = Progress(), RunFolder.fresh(args.run_id)
    session = Session.of(setup_of(args, job, file, progress.code()), folder, args.address)

    def start() -> Handle:
        with located(file):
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
