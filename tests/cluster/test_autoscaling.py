"""Ray's own autoscaler, whose fake provider starts each node as more processes on the head's machine."""

import asyncio
import json

from support.nodes import Machine, write

HEAD = "f" * 51 + "00000"  # the id that the fake provider expects


def node_type(most, cpus=2, **labels):
    resources = {"CPU": cpus, "object_store_memory": 10**8}
    return {"resources": resources, "labels": labels, "node_config": {}, "min_workers": 0, "max_workers": most}


CONFIG = {
    "cluster_name": "fake",
    "max_workers": 5,
    "idle_timeout_minutes": 0.1,
    "provider": {  # by its module, for Ray's wheel lacks the defaults that the type fake_multinode reads
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "head_node_id": HEAD,
        **dict.fromkeys(["use_node_id_as_ip", "launch_multiple", "disable_node_updaters"], True),
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": node_type(0, cpus=0),
        "low": node_type(2, **{"mobula/ceiling": "PUBLIC"}),
        "usual": node_type(3, **{"mobula/ceiling": "INTERNAL"}),
    },
    "file_mounts": {},
    **{name: [] for name in ("cluster_synced_files", "setup_commands", "head_setup_commands", "worker_setup_commands")},
}
PROGRAM = """
import json, sys, time
import mobula, ray

def nodes():
    return {n["NodeID"]: n["Labels"]["mobula/ceiling"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}

def wait_for(condition):
    while not condition():
        time.sleep(0.2)

ray.init("auto")
before, used = nodes(), set()
with mobula.Session(model=json.loads(sys.argv[1]), classification_ceiling="INTERNAL") as session:
    session.on(lambda event: event.type == "subagent.started" and used.add(event.data.node_id))
    fleet = session.fleet.map("Row {n}", [{"n": n} for n in range(1000)], concurrency=32)
    wait_for(lambda: len(used) == 2)
    open("spread", "w").close()
    grown, status = nodes(), fleet.wait().status
wait_for(lambda: not nodes())
with open("seen.json", "w") as file:  # not on standard output, where Ray prints at any time
    json.dump([before, grown, list(used), status], file)
"""


def test_the_cluster_grows_for_a_wide_fleet_and_shrinks_afterwards(network, provider):
    head = Machine(network, "head")

    async def script(request):
        await asyncio.sleep(0 if (head.disk / "spread").exists() else 2)
        return "Done."

    provider.script = script
    config = CONFIG | {"provider": CONFIG["provider"] | {"gcs_address": f"{head.ip}:6379"}}
    head.start_head(
        "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={write(head, {'c.json': config})}/c.json",
        RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_CLOUD_INSTANCE_ID=HEAD, RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD,
    )  # fmt: skip
    head.check("python", "-c", PROGRAM, json.dumps(provider.model))
    before, grown, used, status = json.loads((head.disk / "seen.json").read_text())
    assert (before, status) == ({}, "completed")
    assert grown == dict.fromkeys(used, "INTERNAL")  # four CPUs for 32 sessions, and none that they may not use
