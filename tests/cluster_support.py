"""A real Ray cluster and S3 server on one machine. Each node has its own network, processes, /tmp and home."""

import itertools
import os
import secrets
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import requests
from support import wait_for

from sdoh_ray.errors import UserError
from sdoh_ray.storage import locate

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
HOST = "10.77.0.1"  # the bridge, where the tests and the S3 server are
CORES = 3  # of a worker. With so many, a lost node's actors do not all fit on the other.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://{HOST}:8333",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "SDOH_API_KEY": secrets.token_hex(16),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin",
}
_SOONER = {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "3000"}  # to miss a dead node
_numbers = itertools.count(2)


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


@contextmanager
def running(command, log, **options):
    with log.open("wb") as file, psutil.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def network_and_store(folder):
    """A bridge for the nodes to join, with SeaweedFS on it. Yields a bucket."""
    assert list(psutil.net_if_addrs()) == ["lo"], "This needs a network of its own. Run `make test-cluster`."
    ip("link", "add", "bridge0", "type", "bridge")
    ip("address", "add", f"{HOST}/24", "dev", "bridge0")
    ip("link", "set", "bridge0", "up")
    weed = [ROOT / ".venv-seaweedfs/bin/weed", "server", "-s3", f"-ip={HOST}", f"-dir={folder}"]
    weed += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32"]

    def bucket():
        with suppress(OSError, UserError):
            path = locate("s3://bucket")
            path.fs.makedirs("bucket", exist_ok=True)
            (path / "ready").write_text("yes")
            return path

    with running(weed, folder / "log", env=ENVIRONMENT, cwd=folder):
        yield wait_for(bucket)
    ip("link", "delete", "bridge0")


class Node:
    def __init__(self, folder):
        number = next(_numbers)
        self.name, self.ip = f"node{number}", f"10.77.0.{number}"
        self.disk = folder / self.name  # its /tmp
        self.home = self.disk / "home"
        self.home.mkdir(parents=True)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # as in cluster/Dockerfile

    @contextmanager
    def run(self, command, environment):
        namespaces = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))  # so that a job lasts until it is upset
        machine = [
            "taskset",
            "-c",
            cores,
            *namespaces,
            ROOT / "scripts/test-node",
            self.name,
            self.ip,
            self.disk,
            *command,
        ]
        environment = ENVIRONMENT | {"HOME": str(Path.home())} | environment
        with running(machine, self.disk / "log", env=environment) as self.process:
            wait_for(self.process.children)
            ip("link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", self.process.pid)
            ip("link", "set", self.name, "master", "bridge0", "up")
            yield

    def kill(self):
        """Every process of the machine ends at once, and its address stops answering."""
        ip("link", "set", self.name, "down")
        self.process.kill()
        self.process.wait()

    def received_bytes(self):
        return psutil.net_io_counters(pernic=True)[self.name].bytes_sent

    def stock(self, base):
        """Give it a hub model, as its own download would."""
        snapshot = base.fetch()
        target = self.home / ".cache/huggingface/hub" / snapshot.relative_to(snapshot.parents[2])
        shutil.copytree(snapshot, target, dirs_exist_ok=True)
        (target.parents[1] / "refs").mkdir(exist_ok=True)
        (target.parents[1] / "refs/main").write_text(snapshot.name)


class Cluster(ExitStack):
    """A head that takes no work, and the workers that are added to it."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.head, self.workers = folder, Node(folder), []
        self.url = f"http://{self.head.ip}:8265"

    def start(self, *options, **environment):
        head = ["--head", "--num-cpus=0", "--dashboard-host=0.0.0.0", *options]
        self._start(self.head, head, environment | _SOONER)
        wait_for(self.alive)

    def add_workers(self, count):
        for _ in range(count):
            self.workers.append(node := Node(self.folder))
            self._start(node, [f"--address={self.head.ip}:6379", f"--num-cpus={CORES}"], {})
        wait_for(lambda: {node.ip for node in self.workers} <= set(self.alive().values()))

    def _start(self, node, options, environment):
        command = ["ray", "start", "--block", f"--node-ip-address={node.ip}", "--object-store-memory=1000000000"]
        self.enter_context(node.run([*command, *options], environment))

    def kill(self, node):
        self.workers.remove(node)
        node.kill()

    def get(self, path, **parameters):
        headers = {"Authorization": f"Bearer {ENVIRONMENT['RAY_AUTH_TOKEN']}"}
        response = requests.get(self.url + path, parameters, headers=headers, timeout=(10, 120))
        response.raise_for_status()
        return response.json()

    def list(self, kind):
        return self.get(f"/api/v0/{kind}", limit=10_000)["data"]["result"]["result"]

    def alive(self):
        """The address of each node that is up, by its id."""
        with suppress(requests.RequestException):
            return {node["node_id"]: node["node_ip"] for node in self.list("nodes") if node["state"] == "ALIVE"}
        return {}

    def client(self, program, *arguments):
        """Run `ray` or `serve` as on a laptop, at the top of the clone."""
        environment = ENVIRONMENT | {"HOME": str(self.folder), "RAY_API_SERVER_ADDRESS": self.url}
        environment["RAY_DASHBOARD_ADDRESS"] = self.url
        command = [BIN / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr

    def submit(self, script, *arguments, env="jobs/env.yaml"):
        name = uuid.uuid4().hex
        submit = ["job", "submit", "--no-wait", "--submission-id", name, *(["--runtime-env", env] if env else [])]
        self.client("ray", *submit, "--", "python", script, *arguments)
        return Job(self, name)


class Job:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def info(self):
        return self.cluster.get(f"/api/jobs/{self.name}")

    def logs(self):
        return self.cluster.get(f"/api/jobs/{self.name}/logs")["logs"]

    def has_ended(self):
        return self.info()["status"] not in ("PENDING", "RUNNING")

    def until(self, condition):
        """Wait for a moment in the middle of the job."""
        poll(lambda: condition() or self.has_ended())
        assert not self.has_ended(), self.logs()

    def stop(self):
        self.cluster.client("ray", "job", "stop", self.name)
        poll(self.has_ended)

    def finish(self, status=0):
        """What it printed."""
        poll(self.has_ended)
        assert self.info()["driver_exit_code"] == status, self.logs()
        return self.logs()

    def refusal(self):
        printed = self.finish(status=2)
        assert "Traceback" not in printed
        return printed.splitlines()[-1]

    def nodes_of(self, kind, is_wanted):
        """The addresses that some of its tasks or actors ran on."""
        addresses = {node["node_id"]: node["node_ip"] for node in self.cluster.list("nodes")}
        job = self.info()["job_id"]
        rows = [row for row in self.cluster.list(kind) if row["job_id"] == job and row["node_id"] and is_wanted(row)]
        return {addresses[row["node_id"]] for row in rows}


def poll(condition):
    """As `wait_for`, for conditions that cost the cluster something to answer."""
    return wait_for(lambda: condition() or time.sleep(0.5), 600)
