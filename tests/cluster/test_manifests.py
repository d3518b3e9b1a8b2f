"""The cluster files, as far as they can be checked without a cloud."""

import subprocess
from pathlib import Path

import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from mobula import Level
from mobula.actors.placement import CEILING_LABEL

ROOT = Path(__file__).parents[2]


def test_cluster_yaml_fits_rays_schema_and_its_commands_parse():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"
    workers = [kind for name, kind in config["available_node_types"].items() if name != config["head_node_type"]]
    assert [Level(kind["labels"][CEILING_LABEL]) for kind in workers] == [Level.CONFIDENTIAL, Level.PUBLIC]
    for command in (command for key in config if key.endswith("_commands") for command in config[key]):
        subprocess.run(["bash", "-n", "-c", f"({command})"], check=True)


def test_the_kuberay_head_keeps_runs_on_its_claim():
    claim, cluster = yaml.safe_load_all((ROOT / "examples/kuberay.yaml").read_text())
    pod = cluster["spec"]["headGroupSpec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    (mount,), variables = container["volumeMounts"], {item["name"]: item["value"] for item in container["env"]}
    assert (volume["name"], volume["persistentVolumeClaim"]["claimName"]) == (mount["name"], claim["metadata"]["name"])
    assert Path(variables["MOBULA_HOME"]).is_relative_to(mount["mountPath"])
    assert all(Level(group["labels"][CEILING_LABEL]) for group in cluster["spec"]["workerGroupSpecs"])
