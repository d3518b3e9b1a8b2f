"""The `mobula` command. Each command imports only what it needs, and none imports Ray."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from mobula.cli.arguments import parser
from mobula.cli.terminal import say
from mobula.policies.errors import InputError, MobulaError


def main(argv: Sequence[str] | None = None) -> NoReturn:
    args = parser().parse_args(argv)
    try:
        status = getattr(import_module(f"mobula.cli.{args.module}"), args.command)(args)
        sys.stdout.flush()
    except MobulaError as error:
        say(f"mobula: {error}")
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `mobula events ID | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        say(f"mobula: {error}")
        status = 1
    sys.exit(status)
