"""The commands about what a run changed in its workspace."""

import sys
from argparse import Namespace

from mobula.cli.terminal import say, show
from mobula.runtime.store import RunFolder
from mobula.runtime.views.runs import snapshots_of


def diff(args: Namespace) -> int:
    text = snapshots_of(RunFolder.find(args.id)).diff()
    if not text:
        say("The run has changed no file.")
    elif sys.stdout.isatty():
        show(text.removesuffix("\n"))
    else:  # exactly, for `git apply`
        sys.stdout.buffer.write(text.encode())
    return 0


def undo(args: Namespace) -> int:
    folder = RunFolder.find(args.id)
    with folder.hold():
        undone = snapshots_of(folder).undo()
    for path in undone.restored:
        show(f"restored  {path}")
    for path in undone.left:
        show(f"left      {path}, which has changed since")
    if not undone.restored and not undone.left:
        say("There is nothing to undo.")
    return 1 if undone.left else 0
