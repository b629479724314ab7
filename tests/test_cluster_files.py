"""The files in jobs/, cluster/ and serve/, against the schemas and parsers of the programs that will read them."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from sdoh_ray import node_groups
from sdoh_ray.cli.main import app
from sdoh_ray.training.settings import load_settings

ROOT = Path(__file__).parent.parent
KUBERAY = sorted((ROOT / "cluster").glob("ray*.yaml"))
IN_IMAGE = "/home/ray/sdoh-ray/jobs/"


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


def ray_cluster(path):
    """The RayCluster that KubeRay makes of a manifest."""
    spec = read(path)["spec"]
    spec = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    return {"metadata": {"name": "sdoh", "namespace": "default"}, "spec": spec}


def groups(cluster):
    return [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]


def parse_job(python, script, *arguments):
    assert python == "python"
    assert (ROOT / "jobs" / script).is_file()
    name = script.removesuffix(".py")
    given = get_command(app).commands[name].make_context(name, list(arguments)).params
    assert given["output"].startswith("s3://")
    if "preset" in given:
        load_settings(given["preset"], given["overrides"] or ())
    return given


def parse_ray(command, arguments):
    return command.make_context(command.name, arguments).params


@pytest.fixture
def on_kubernetes(monkeypatch, tmp_path):
    """As in a head's pod, with the API server's answer given by the test."""
    (tmp_path / "namespace").write_text("default")
    monkeypatch.setattr(node_groups, "_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setattr(node_groups, "_LAUNCHER_CONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("RAY_CLUSTER_NAME", "sdoh")
    client = "ray.autoscaler._private.kuberay.node_provider.KubernetesHttpApiClient"
    return lambda cluster: monkeypatch.setattr(f"{client}.get", lambda _, path: {"rayclusters/sdoh": cluster}[path])


@pytest.mark.parametrize("script", sorted((ROOT / "jobs").glob("*.py")), ids=lambda path: path.name)
def test_a_job_script_is_the_command_of_its_name(script):
    done = subprocess.run([sys.executable, script, "--help"], capture_output=True, text=True, check=True)
    assert f"sdoh {script.stem} " in done.stdout


@pytest.mark.parametrize("page", ["jobs/README.md", "docs/cluster.md"])
def test_the_lines_that_submit_jobs_parse(page):
    from ray.dashboard.modules.job.cli import submit
    from ray.runtime_env import RuntimeEnv

    lines = re.findall(r"^ray job submit (.*)", (ROOT / page).read_text().replace("\\\n", " "), re.MULTILINE)
    assert lines
    for line in lines:
        given = parse_ray(submit, shlex.split(line, comments=True))
        parse_job(*given["entrypoint"])
        assert set(RuntimeEnv(**read(given["runtime_env"]))) <= RuntimeEnv.known_fields


@pytest.mark.parametrize("path", KUBERAY, ids=lambda path: path.name)
def test_a_manifest_is_closed_and_rays_autoscaler_accepts_it(path, on_kubernetes):
    from ray.scripts.scripts import start

    cluster = ray_cluster(path)
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    assert cluster["spec"]["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"rayproject/ray:{cluster['spec']['rayVersion']}-" in (ROOT / "cluster/Dockerfile").read_text()
    assert f"ray=={cluster['spec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    for group in groups(cluster):
        parse_ray(start, [f"--{key}={value}" for key, value in group["rayStartParams"].items()])
    on_kubernetes(cluster)
    head, *workers = node_groups.possible_nodes()  # which validates it against the autoscaler's schema
    assert head["CPU"] == 0
    assert len(workers) == sum(group["maxReplicas"] for group in groups(cluster)[1:])

    cluster["spec"]["enableInTreeAutoscaling"] = False
    assert node_groups.possible_nodes() == []


@pytest.mark.parametrize("path", [p for p in KUBERAY if p.name.startswith("rayjob")], ids=lambda path: path.name)
def test_a_rayjob_parses_and_fits_its_cluster(path, on_kubernetes):
    from ray.runtime_env import RuntimeEnv

    spec = read(path)["spec"]
    python, script, *arguments = shlex.split(spec["entrypoint"])
    given = parse_job(python, script.removeprefix(IN_IMAGE), *arguments)
    assert set(RuntimeEnv(**yaml.safe_load(spec.get("runtimeEnvYAML", "{}")))) <= RuntimeEnv.known_fields
    on_kubernetes(ray_cluster(path))
    resource, count = ("CPU", given["actors"]) if "actors" in given else ("GPU", given["workers"])
    assert sum(node.get(resource, 0) for node in node_groups.possible_nodes()) >= count


@pytest.mark.engines
@pytest.mark.parametrize("path", KUBERAY, ids=lambda path: path.name)
def test_pod_templates_meet_kubernetes_schema(path):
    from kubernetes_validate import validate

    release = version("kubernetes-validate").rpartition(".")[0]
    for group in groups(ray_cluster(path)):
        validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}, release, True)


def test_the_rayservice_holds_the_gpu_file():
    from ray.serve.schema import ServeDeploySchema

    from sdoh_ray.serving.app import Arguments

    config, wanted = yaml.safe_load(read("cluster/rayservice.yaml")["spec"]["serveConfigV2"]), read("serve/gpu.yaml")
    [application] = ServeDeploySchema.model_validate(config).applications
    wanted["applications"][0]["args"]["model"] = Arguments(**application.args).model
    assert config == wanted


def test_the_launcher_file(monkeypatch, tmp_path):
    from ray.autoscaler._private.util import prepare_config, validate_config
    from ray.scripts.scripts import start

    config = prepare_config(read("cluster/ssh.yaml"))
    validate_config(config)
    head, worker = (
        parse_ray(start, shlex.split(config[f"{kind}_start_ray_commands"][-1])[2:]) for kind in ("head", "worker")
    )
    assert head["dashboard_host"] == "127.0.0.1"
    assert head["disable_usage_stats"] and worker["disable_usage_stats"]

    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setattr(node_groups, "_LAUNCHER_CONFIG", str(tmp_path / "config.yaml"))
    assert node_groups.possible_nodes() == []  # it says nothing of the machines, so those that are up count
