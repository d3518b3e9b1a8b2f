"""Machines for cluster tests. Each has its own network, disk and processes, and they share only a switch.

None has a route to anywhere else. A machine lasts as long as a pipe from this process is open, so nothing outlives it.
"""

import ctypes
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from aiohttp import web
from support.provider import Provider

from mobula.runtime.store import RunFolder
from mobula.runtime.views.events import read_events

SWITCH = "10.77.0.1"
# So that a silent node counts as dead after ten seconds, not a minute.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_timeout_ms": 3000}
QUICK |= {"health_check_failure_threshold": 3, "enable_metrics_collection": False}

# `ray start --address`, but for its refusal to run with RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0.
_JOIN = """
import json, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
Node(RayParams(object_store_memory=10**8, **json.loads(sys.argv[1])), shutdown_at_exit=False, spawn_reaper=False)
"""


def _hold(*namespaces, setup):
    holder = subprocess.Popen(
        ["unshare", *namespaces, "sh", "-ec", f"ip link set lo up; {setup}; echo ready; read _ || true"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert holder.stdout.readline() == b"ready\n"
    return holder


class Network:
    """Every machine sees its own disk at `root`."""

    def __init__(self):
        if os.geteuid() and not os.environ.get("CI"):
            pytest.skip("only root can make network namespaces")
        self.root = Path(tempfile.mkdtemp(prefix="n", dir="/tmp"))  # short, for the paths of sockets
        self.token, self.machines = secrets.token_hex(16), []
        bridge = f"ip link add lan type bridge; ip address add {SWITCH}/24 dev lan; ip link set lan up"
        self._switch = _hold("--net", setup=bridge)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in self.machines:
            machine.kill()
        self._switch.communicate()
        shutil.rmtree(self.root)

    def ip(self, command):
        subprocess.run(["nsenter", "-t", str(self._switch.pid), "--net", "ip", *command.split()], check=True)

    def socket(self):
        """One that listens on the switch's address."""

        def make():
            with open(f"/proc/{self._switch.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0  # for this thread alone
            return socket.create_server((SWITCH, 0))

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(make).result()


class Machine:
    def __init__(self, network, disk):
        """Machines with the same `disk` name have the same files."""
        network.machines.append(self)
        self.network, self.disk, number = network, network.root / disk, len(network.machines) + 1
        self.ip, self._port = f"10.77.0.{number}", f"port{number}"
        self.node_id = f"{number:056x}"
        (self.disk / "home").mkdir(parents=True, exist_ok=True)
        (self.disk / "home/ray_bootstrap_config.yaml").write_text("{}")  # or a head asks which cloud it is on
        mounts = f"mount -t tmpfs shm /dev/shm; mount --bind {self.disk} {network.root}"
        self._holder = _hold("--net", "--pid", "--fork", "--mount-proc", setup=mounts)
        self._environment = {name: os.environ[name] for name in ("PYTHONPATH", "LANG") if name in os.environ} | {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "HOME": f"{network.root}/home",
            "TMPDIR": str(network.root),
            "MOBULA_HOME": f"{network.root}/state",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": network.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray looks for a route to the internet to learn its address
        }
        network.ip(f"link add {self._port} up master lan type veth peer name eth0 netns {self._holder.pid}")
        self.check("sh", "-ec", f"ip address add {self.ip}/24 dev eth0; ip link set eth0 up")

    def start(self, *command, **variables):
        inside = [f"--{kind}=/proc/{self._holder.pid}/ns/{name}" for kind, name in _NAMESPACES.items()]
        return subprocess.Popen(
            ["nsenter", *inside, "env", "-C", self.network.root, *map(str, command)],
            env=self._environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def check(self, *command, **variables):
        return finish(self.start(*command, **variables))

    def start_head(self, *options, **variables):
        """Returns the cluster's address."""
        self.check(
            "ray", "start", "--head", f"--node-ip-address={self.ip}", "--object-store-memory=100000000",
            f"--system-config={json.dumps(QUICK)}", *options, **self._identity() | variables,
        )  # fmt: skip
        return f"{self.ip}:6379"

    def join(self, address, **options):
        options |= {"gcs_address": address, "node_ip_address": self.ip}
        self.check("python", "-c", _JOIN, json.dumps(options), **self._identity())

    def _identity(self):
        """MACHINE is how a Python tool on another node than the run's own tells where it is."""
        return {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": self.node_id, "MACHINE": self.disk.name}

    def cut(self):
        """Packets vanish, and nobody is told."""
        self.network.ip(f"link set {self._port} nomaster")

    def kill(self):
        """When the first process of a namespace ends, the kernel kills all the others."""
        if self._holder.returncode is None:
            self._holder.communicate()


_NAMESPACES = {"net": "net", "mount": "mnt", "pid": "pid_for_children"}


def finish(process, status=0):
    """A process's standard output or, if it is meant to fail, its standard error."""
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, f"{output}\n{errors}"
    return errors if status else output


class SharedProvider(Provider):
    """A scripted model that every machine can reach."""

    def __init__(self, network):
        super().__init__()
        self._socket = network.socket()

    def __enter__(self):
        super().__enter__()
        self.model["base_url"] = f"http://{SWITCH}:{self._socket.getsockname()[1]}/v1"
        return self

    async def _start(self):
        await super()._start()
        await web.SockSite(self._runner, self._socket).start()


def write(machine, files):
    """Into the folder `work`, which is returned as the machine sees it. What is not text is written as JSON."""
    for name, content in files.items():
        path = machine.disk / "work" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return machine.network.root / "work"


def events(machine, run_id, kind):
    folder = RunFolder(machine.disk / "state/runs" / run_id)
    return [event for event in read_events(folder) if event.type == kind]


def nodes_of(machine, run_id):
    """The node on which each todo or member started."""
    return {e.data.tool_call_id: e.data.node_id for e in events(machine, run_id, "subagent.started")}
