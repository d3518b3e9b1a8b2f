"""From a job file and a command's options to the setup of a run."""

import os
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec
from msgspec.structs import replace

from mobula.policies.errors import InputError
from mobula.runtime import spec
from mobula.runtime.grants import as_models
from mobula.runtime.jobfile import JobFile
from mobula.runtime.owner.setup import Code, Setup, anchored
from mobula.runtime.parsing import parse


def setup_of(args: Namespace, job: spec.Job, file: JobFile | None, code: Code, **options: Any) -> Setup:
    """A job's configuration, as the command's options change it."""
    fields = {name: getattr(job, name) for name in spec.Config.__struct_fields__}
    if limits := limits_of(args):
        fields["limits"] = parse({"limits": msgspec.to_builtins(job.limits) | limits}, spec.Config).limits
    config = replace(spec.Config(**fields), plugin_dirs=[*job.plugin_dirs, *map(os.path.abspath, args.plugin_dir)])
    if args.model:
        config.model = list(
            anchored(list(as_models(args.model, as_models(job.model) if job.model else ())), os.getcwd())
        )
    folder, protected = (str(file.path.parent), [str(file.path)]) if file else (os.getcwd(), [])
    with located(file):
        return Setup(config, folder, code, protected=protected, **options)


def located(file: JobFile | None) -> AbstractContextManager[None]:
    return file.located() if file else nullcontext()


def limits_of(args: Namespace) -> dict[str, str | None]:
    limits: dict[str, str | None] = {}
    for pair in getattr(args, "limit", ()):
        key, equals, value = pair.partition("=")
        if not equals or not value:
            raise InputError(f"--limit takes KEY=VALUE, such as max_model_calls=500, and not {pair!r}.")
        limits[key.strip().lower()] = None if value.strip().lower() in ("none", "null") else value
    return limits
