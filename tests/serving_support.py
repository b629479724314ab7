"""A running service, and a client for it."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families
from support import SDOH

KEY = "a-key-for-tests-only"
COLUMNS = ("note_id", "start", "end", "sentence", "category", "attribute", "adverse")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Client:
    port: int
    key: str = KEY
    process: subprocess.Popen | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, method, path, kind="application/json", **options):
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": kind}
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, headers=headers, timeout=300, **options)

    def get(self, path):
        return self.send("GET", path)

    def score(self, notes):
        return self.send("POST", "/v1/score", json={"notes": notes})

    def classify(self, *sentences):
        return self.send("POST", "/v1/classify", json={"sentences": sentences})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def rows(response):
    """A response's findings as `support.read_rows` gives a batch run's."""
    assert response.status_code == 200, response.text
    findings = [finding for result in response.json()["results"] for finding in result["findings"]]
    return sorted(tuple(finding[name] for name in COLUMNS) for finding in findings)


def replicas(parent, deployment):
    """The processes of a deployment, among the descendants of one that the test started."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if f"ServeReplica:sdoh:{deployment}" in " ".join(child.cmdline()):
                found.append(child)
    return found


@contextmanager
def sdoh_serve(model, key=KEY, **environment):
    port = free_port()
    with subprocess.Popen(
        [*SDOH, "serve", "--model", str(model), "--port", str(port)],
        env=os.environ | {"SDOH_API_KEY": key} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            said = ""
            while f"at http://127.0.0.1:{port}" not in said:
                said += (line := process.stdout.readline())
                assert line, said
            yield Client(port, key, process)
        finally:
            process.terminate()
            process.wait(180)
