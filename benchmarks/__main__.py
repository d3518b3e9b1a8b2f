"""The benchmarks' command line. Tables go to standard output, and progress to standard error."""

import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection

from benchmarks import compare, report, workloads
from benchmarks.extras import EXTRAS, Plan, Reading
from benchmarks.rig import rig


def run(args: Namespace) -> None:
    if missing := [name for name in args.only if not compare.python_of(name).exists()]:
        sys.exit(f"Not installed: {', '.join(missing)}. Run `python -m benchmarks install` first.")
    with rig() as made:
        results = report.Report(list(compare.compare(made, args.only, args.workloads, args.runs)))
    print(results.markdown())
    if args.plot:
        results.plot(args.plot)


def extras(args: Namespace) -> None:
    figures: dict[str, list[Reading]] = {}
    for name in args.only:
        with rig() as made:
            for reading in EXTRAS[name](Plan(made, args.runs, args.scale)):
                print(f"{reading.figure}: {reading.value:,.{reading.digits}f}", file=sys.stderr)
                figures.setdefault(reading.figure, []).append(reading)
    rows = (
        (figure, report.spread([reading.value for reading in readings], readings[0].digits), readings[0].bar)
        for figure, readings in figures.items()
    )
    print(f"{report.table(('Figure', 'Measured', 'Bar'), rows)}\n\n{report.machine(args.runs)}")


def add_choice(parser: ArgumentParser, option: str, known: Collection[str]) -> None:
    def names(text: str) -> list[str]:
        if not set(chosen := text.split(",")) <= set(known):
            raise ArgumentTypeError(f"choose from {','.join(known)}")
        return list(dict.fromkeys(chosen))

    parser.add_argument(option, type=names, default=list(known), metavar="A,B", help=f"default: {','.join(known)}")


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > 0:
            raise ArgumentTypeError("it must be more than 0")
        return kind(text)

    return number


def main() -> None:
    top = ArgumentParser("python -m benchmarks", description="Time mobula against a provider with no model behind it.")
    commands = top.add_subparsers(required=True)
    install = commands.add_parser("install", help="put each peer in an environment of its own, under .bench/")
    install.set_defaults(act=lambda _: compare.install())
    beside = commands.add_parser("run", help="time mobula beside its peers")
    add_choice(beside, "--only", compare.TITLES)
    add_choice(beside, "--workloads", workloads.COMPARED)
    beside.add_argument("--plot", metavar="FILE", help="also draw the medians, as SVG")
    alone = commands.add_parser("extras", help="time mail, start-up, commands, growth, resuming and live progress")
    add_choice(alone, "--only", EXTRAS)
    alone.add_argument("--scale", type=positive(float), default=1.0, help="shrink the large runs, for a quick look")
    for command, act in ((beside, run), (alone, extras)):
        command.add_argument("--runs", type=positive(int), default=5, help="default: %(default)s")
        command.set_defaults(act=act)
    args = top.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a cluster which is up is taken down
    args.act(args)


if __name__ == "__main__":
    main()
