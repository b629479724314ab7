"""The application on a running Ray: config files, scaling, overload and faults."""

import asyncio
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from unittest.mock import patch

import psutil
import pytest
import yaml
from serving_support import COLUMNS, KEY, Client, free_port, replicas, rows
from support import note_rows, wait_for

import sdoh_ray
from sdoh_ray.ray_cluster import connect

pytestmark = pytest.mark.engines
CONFIGS = Path(__file__).resolve().parents[1] / "serve"
NOTES = note_rows(40, sentences=20)


@pytest.fixture(scope="module")
def client():
    """Serve on the address of the config files, which is not loopback."""
    port = free_port()
    with patch.dict(os.environ, SDOH_API_KEY=""), connect("local"):
        from ray import serve

        serve.start(http_options=config("cpu.yaml")["http_options"] | {"port": port})
        yield Client(port)
        serve.shutdown()


@pytest.fixture(scope="module")
def expected(tiny_cascade):
    model = sdoh_ray.load(tiny_cascade)
    findings = {note["note_id"]: model.score(note["text"], note["note_id"]) for note in NOTES}
    return {id_: sorted(tuple(getattr(f, c) for c in COLUMNS) for f in some) for id_, some in findings.items()}


def config(name):
    return yaml.safe_load((CONFIGS / name).read_text())


def deploy(content):
    """What `serve deploy` and KubeRay have the controller do."""
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    _get_global_client().deploy_apps(ServeDeploySchema.model_validate(content))


def status():
    from ray import serve

    return serve.status().applications["sdoh"]


def running(deployment):
    return status().deployments[deployment].replica_states.get("RUNNING", 0)


@contextmanager
def load(client, clients, expected):
    """Clients that send notes without pause. Yields a count of the statuses. A wrong answer fails the test."""
    seen, done = Counter(), Event()

    def work(number):
        while not done.is_set():
            note = NOTES[(number := number + 1) % len(NOTES)]
            response = client.score([note])
            seen[response.status_code] += 1
            if response.ok:
                assert rows(response) == expected[note["note_id"]]
            else:
                assert response.status_code in (503, 504) and response.headers["Retry-After"]
                done.wait(0.2)

    with ThreadPoolExecutor(clients) as threads:
        results = threads.map(work, range(clients))
        try:
            yield seen
        finally:
            done.set()
        list(results)


def test_a_config_file_needs_a_key_by_the_proxys_real_address(client, tiny):
    content = config("cpu.yaml")
    content["http_options"]["host"] = "127.0.0.1"  # too late: the proxy is up
    content["applications"][0]["args"]["model"] = str(tiny)
    deploy(content)
    wait_for(lambda: status().status == "DEPLOY_FAILED")
    assert "needs an API key" in status().message
    assert client.classify("She is homeless.").status_code == 404


def test_the_cpu_file_serves_a_model_without_gates_from_a_url(client, tiny):
    content = config("cpu.yaml")
    app = content["applications"][0]
    app["args"]["model"] = tiny.as_uri()
    app["runtime_env"] = {"env_vars": {"SDOH_API_KEY": KEY}}
    app["deployments"][0]["autoscaling_config"]["min_replicas"] = 2
    deploy(content)
    wait_for(lambda: status().status == "RUNNING" and client.get("/healthz").ok)
    assert replace(client, key="").classify("She is homeless.").status_code == 401
    for _ in range(20):
        assert [row[4] for row in rows(client.classify("She is homeless.", "He has a cough."))] == ["housing"]
    assert [client.metric("sdoh_findings_total") for _ in range(6)] == [20] * 6  # whichever ingress is asked


def test_the_gpu_file_asks_for_a_gpu_for_the_labeller_alone(client, two_step):
    from ray import serve
    from ray.serve.context import _get_global_client

    serve.delete("sdoh")  # or Serve may wake the labeller for the last test's requests
    content = config("gpu.yaml")
    app = content["applications"][0]
    app["args"]["model"] = str(two_step)
    app["runtime_env"] = {"env_vars": {"SDOH_API_KEY": KEY}}
    app["deployments"][2]["autoscaling_config"]["initial_replicas"] = 0
    deploy(content)
    fingerprint = sdoh_ray.load(two_step).fingerprint
    wait_for(lambda: client.get("/healthz").headers.get("X-Model-Fingerprint") == fingerprint)
    wait_for(lambda: status().status == "RUNNING")
    deployments = _get_global_client().get_serve_details()["applications"]["sdoh"]["deployments"]
    gpus = {name: d["deployment_config"]["ray_actor_options"].get("num_gpus") for name, d in deployments.items()}
    assert gpus == {"Ingress": None, "Gate": None, "Labeller": 1}
    assert client.get("/healthz").json()["stages"]["labeller"] == "asleep"


class TestFaults:
    """The real model, with a labeller that is slow, that certain words upset, and that a file breaks."""

    @pytest.fixture(scope="class")
    @staticmethod
    def switches(client, tiny_cascade, tmp_path_factory):
        from ray import serve

        from sdoh_ray.serving.app import Arguments, application

        folder = tmp_path_factory.mktemp("switches")

        def open_model():
            model = sdoh_ray.load(tiny_cascade)
            real = model.labeller.scores

            def scores(sentences):
                texts = sentences.to_pylist()
                if (folder / "broken").exists() or any("Zebulon" in text for text in texts):
                    raise ValueError(texts)
                while (folder / "stuck").exists():
                    time.sleep(0.05)
                time.sleep(0.02 * len(texts))
                result = real(sentences)
                result[["Quentin" in text for text in texts]] = float("nan")
                return result

            model.labeller.scores = scores
            return model

        with patch.dict(os.environ, SDOH_API_KEY=KEY):
            app = application(sdoh_ray.load(tiny_cascade), open_model, Arguments(timeout_s=15, gpus=0))
        labeller = app._bound_deployment.init_args[1]._bound_deployment._deployment_config
        labeller.autoscaling_config = labeller.autoscaling_config.model_copy(
            update={
                "min_replicas": 0,
                "max_replicas": 2,
                "look_back_period_s": 2,
                "metrics_interval_s": 0.5,
                "downscale_delay_s": 6,
            }
        )
        serve.delete("sdoh")
        serve.run(app, name="sdoh")
        return folder

    @pytest.fixture(autouse=True)
    def answering(self, client, switches):
        wait_for(lambda: client.classify("She is homeless.").ok)

    def test_a_bad_request_fails_alone_and_leaves_no_text_in_logs(self, client):
        import ray

        sentences = ["She is homeless.", "Zebulon is homeless.", "He is widowed.", "Quentin is homeless."] * 8
        before = client.metric("sdoh_batches_total", deployment="labeller")
        with ThreadPoolExecutor(32) as threads:
            slow = threads.submit(client.score, NOTES)  # behind which the others gather into a batch
            responses = list(threads.map(client.classify, sentences))
        assert slow.result().ok
        assert [response.status_code for response in responses] == [200, 500, 200, 502] * 8
        assert all(rows(response) for response in responses[::2])
        assert not any("homeless" in response.text for response in responses[1::2])
        assert client.metric("sdoh_batches_total", deployment="labeller") > before
        logs = Path(ray._private.worker._global_node.get_logs_dir_path()).rglob("*")
        logged = b"".join(path.read_bytes() for path in logs if path.is_file())
        assert b"ValueError, with its message withheld" in logged
        assert b"is homeless" not in logged

    def test_a_killed_replica_causes_no_wrong_answer(self, client, expected):
        with load(client, 8, expected) as seen:
            for deployment in ("Labeller", "Gate"):
                wait_for(lambda: seen[200] > 10)
                replicas(os.getpid(), deployment)[0].kill()
                seen.clear()
            wait_for(lambda: seen[200] > 30 and client.get("/healthz").ok)

    def test_replicas_follow_the_load_down_to_zero(self, client, expected):
        wait_for(lambda: client.get("/healthz").json()["stages"]["labeller"] == "asleep")
        assert client.get("/healthz").ok
        assert rows(client.classify("He has a cough.")) == []
        assert not running("Labeller")

        batches = client.metric("sdoh_batches_total", deployment="labeller")
        with load(client, 12, expected) as seen:
            wait_for(lambda: running("Labeller") == 2 and seen[200] > 50)
        assert client.metric("sdoh_batches_total", deployment="labeller") - batches < seen[200] * 0.8
        wait_for(lambda: not running("Labeller"))

    def test_ten_times_the_load_is_refused_in_flat_memory(self, client):
        """Two labellers answer at most 100 sentences a second. This offers 1,000, in 50 requests of 30 kB."""
        sentences = [f"She is homeless{' ' * 1500}today{'.' * n}" for n in range(1, 21)]

        def memory():
            children = psutil.Process().children(recursive=True)
            return {c.pid: c.memory_info().rss for c in children if c.is_running()}

        def offer(threads, seconds):
            sent = []
            for _ in range(50 * seconds):
                sent.append(threads.submit(client.classify, *(f"{s} {len(sent)}" for s in sentences)))
                time.sleep(0.02)
            return sent

        with ThreadPoolExecutor(400) as threads:
            offer(threads, 6)
            before = memory()
            sent = offer(threads, 10)
            after = memory()
        responses = [future.result() for future in sent]
        refused = [response for response in responses if response.status_code == 503]
        assert {response.status_code for response in responses} <= {200, 503, 504}
        assert len(refused) > len(responses) / 2
        assert all(response.headers["Retry-After"] for response in refused)
        assert sorted(r.elapsed.total_seconds() for r in refused)[len(refused) // 2] < 10  # none sat in a queue
        assert max(after[pid] - before[pid] for pid in before.keys() & after.keys()) < 50 * 2**20
        assert client.get("/healthz").ok

    def test_stages_of_another_model_give_no_answer(self):
        """As an old ingress finds them while a new model rolls out."""
        from ray import serve

        from sdoh_ray.serving.chain import Chain, Link
        from sdoh_ray.serving.metrics import Metrics
        from sdoh_ray.serving.schema import Refusal

        links = [Link(name, serve.get_deployment_handle(name, "sdoh"), 1) for name in ("Gate", "Labeller")]
        with pytest.raises(Refusal, match="being replaced"):
            asyncio.run(Chain(*links, "an old model", Metrics()).find(["He has a cough."], [None], whole=True))

    def test_a_stuck_labeller_times_out(self, client, switches):
        (switches / "stuck").touch()
        response = client.classify("She is homeless.")
        (switches / "stuck").unlink()
        assert response.status_code == 504
        assert "15 s" in response.json()["detail"]

    def test_a_broken_labeller_gives_errors_until_it_is_replaced(self, client, switches):
        (switches / "broken").touch()
        assert client.classify("She is homeless.").status_code in (503, 504)
        wait_for(lambda: not client.classify("She is homeless.").ok and not client.get("/healthz").ok)
        assert rows(client.classify("He has a cough.")) == []
        (switches / "broken").unlink()
        wait_for(lambda: client.classify("She is homeless.").ok and client.get("/healthz").ok)
