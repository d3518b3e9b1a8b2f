"""The process that starts or joins a Ray cluster and serves a pool: `python -m mobula.actors.keeper FOLDER`.

It is a process of its own so that the user's stays free of Ray: of its import time, its signal handlers and its
environment. It ends, and takes all that it started with it, when its standard input closes.
"""

import argparse
import contextlib
import os
import secrets
import shutil
import signal
import sys
import threading
from typing import NoReturn

import psutil

# Ray reads these when it is imported, and hands them to every process that it starts.
_ANY_CLUSTER = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_OWN_CLUSTER = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}  # the first: only 127.0.0.1
_QUICK_START = {
    "enable_metrics_collection": False, "event_stats": False, "enable_timeline": False,
    "task_events_report_interval_ms": 0,
}  # fmt: skip


def start_cluster(folder: str) -> None:
    """A cluster that listens only on loopback, contacts nothing, and writes only in `folder`."""
    os.environ.update(_OWN_CLUSTER, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
    import ray
    from ray._private.node import Node

    # Ray starts its dashboard process even with include_dashboard=False, and that process asks cloud metadata
    # addresses where it runs, even with usage statistics off. The other two serve autoscaling and log forwarding.
    for unneeded in ("start_api_server", "start_monitor", "start_log_monitor"):
        getattr(Node, unneeded)  # fail, and start nothing, if Ray has renamed it
        setattr(Node, unneeded, lambda *_, **__: None)
    ray.init(
        "local", include_dashboard=False, log_to_driver=False, object_store_memory=256 * 2**20,
        _temp_dir=folder, _system_config=_QUICK_START,
    )  # fmt: skip


def join_cluster(address: str) -> None:
    import ray

    ray.init(address, log_to_driver=False)


async def serve(folder: str, stay: bool) -> None:
    import asyncio

    from mobula.actors.pool import Pool, Shape
    from mobula.policies.levels import Level
    from mobula.runtime.link import listen

    usual = Level.CONFIDENTIAL
    standing = {Shape("supervisor"): 1, Shape("worker", usual): 8, Shape("leader", usual): 1, Shape("member", usual): 3}
    pool = Pool(standing if stay else None)
    tending = asyncio.create_task(pool.tend())
    server = await listen(os.path.join(folder, "pool"), pool.accept)
    ends = [tending, asyncio.create_task(pool.finished.wait())]
    for ended in (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
        ended.result()
    server.close()


def end(folder: str) -> NoReturn:
    """Nothing of a run lives in the cluster, so there is nothing to shut down gently."""
    children = psutil.Process().children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=3)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="a private folder, for the pool's socket and Ray's files")
    parser.add_argument("--address", help="join this cluster instead of starting one")
    parser.add_argument("--stay", action="store_true", help="keep actors warm, and end only when told to")
    args = parser.parse_args()
    os.environ.update(_ANY_CLUSTER)

    def watch_owner() -> None:
        os.read(0, 1)
        end(args.folder)

    if not args.stay:
        threading.Thread(target=watch_owner, daemon=True).start()
    try:
        join_cluster(args.address) if args.address else start_cluster(args.folder)
        signal.signal(signal.SIGTERM, lambda *_: end(args.folder))
        import uvloop

        uvloop.run(serve(args.folder, args.stay))
    except Exception as error:
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
    end(args.folder)


if __name__ == "__main__":
    main()
