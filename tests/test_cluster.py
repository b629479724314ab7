"""Jobs and the service on a head and two workers, with S3 as their only shared storage. `make test-cluster`."""

import json
import random
import shutil
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
import yaml
from cluster_support import ENVIRONMENT, ROOT, Cluster, Node, network_and_store, poll
from serving_support import COLUMNS, rows
from support import note_rows, read_rows, run, sentence, write_csv

import sdoh_ray
from sdoh_ray.batch.output import Output
from sdoh_ray.batch.run import score
from sdoh_ray.data.notes import Reading
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.storage import download, files_below
from sdoh_ray.training.settings import load_settings

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def bucket(tmp_path_factory, notes, labelled):
    aws = {name: value for name, value in ENVIRONMENT.items() if name.startswith("AWS")}
    with patch.dict("os.environ", aws), network_and_store(tmp_path_factory.mktemp("store")) as bucket:
        for path in (notes, labelled):
            (bucket / path.name).write_bytes(path.read_bytes())
        yield bucket


@pytest.fixture(scope="module")
def started(bucket, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("nodes")) as cluster:
        cluster.head.stock(sdoh_ray.load("starter").labeller.config.base)
        cluster.start()
        yield cluster


@pytest.fixture
def cluster(started):
    """It has two workers, whatever an earlier test did to them."""
    started.add_workers(2 - len(started.workers))
    return started


@pytest.fixture(scope="module")
def many_notes(bucket, tmp_path_factory, tiny_cascade):
    """Files on S3 in which, as in real notes, few sentences hold a finding; and a local run's output for them."""
    folder, chance = tmp_path_factory.mktemp("many"), random.Random(0)
    for file in range(6):
        texts = [" ".join(sentence(chance, chance.random() < 0.02)[0] for _ in range(150)) for _ in range(1200)]
        path = write_csv(folder / f"{file}.csv", [{"note_id": f"{file}-{i}", "text": t} for i, t in enumerate(texts)])
        (bucket / "many" / path.name).write_bytes(path.read_bytes())
    with patch("sdoh_ray.batch.run.SMALL_CHARACTERS", 10**9):
        score([f"{folder}/*.csv"], str(folder / "out"), sdoh_ray.load(tiny_cascade), Reading())
    return folder


@pytest.fixture(scope="module")
def head_model(started, tiny_cascade):
    """A model folder that only the head has."""
    shutil.copytree(tiny_cascade, started.head.disk / "model")
    return "/tmp/model"


def fetched(folder, to):
    to.mkdir()
    download(folder, to)
    return to


def assert_same_run(remote, local, scratch):
    copy = fetched(remote, scratch / "copy")
    assert len(read_rows(local / "findings")) > 100
    assert read_rows(copy / "findings") == read_rows(local / "findings")
    assert read_rows(copy / "notes", "note_id", "sentences") == read_rows(local / "notes", "note_id", "sentences")
    there, here = (json.loads((folder / "run.json").read_text()) for folder in (copy, local))
    assert there["stages"]["split"]["sentences"] == here["sentences"]
    assert there["findings"] == here["findings"]


def addresses(cluster):
    return {node.ip for node in cluster.workers}


def commits(folder):
    return len(folder.fs.find((folder / "state").path))


def is_scoring(task):
    return (
        "BlockScorer" in task["name"] and task["func_or_class_name"].endswith("submit") and task["state"] == "FINISHED"
    )


def kill_a_scoring_node(cluster, job, out):
    job.until(lambda: commits(out) > 1 and job.nodes_of("tasks", is_scoring) == addresses(cluster))
    cluster.kill(cluster.workers[0])
    assert not (out / "run.json").exists()


def is_trainer(actor):
    return actor["class_name"] == "RayTrainWorker"


class TestScoring:
    def test_the_jobs_api_needs_the_token(self, cluster):
        assert requests.get(f"{cluster.url}/api/jobs/", timeout=60).status_code == 401

    def test_starter_reaches_workers_that_have_no_hub(self, cluster, bucket, notes, sdoh, tmp_path):
        assert not any((node.home / ".cache/huggingface").exists() for node in cluster.workers)
        cluster.submit("score.py", bucket / "notes.csv", "-o", bucket / "starter", "--actors", 1).finish()
        assert sdoh("score", notes, "-o", tmp_path / "here")[0] == 0
        assert_same_run(bucket / "starter", tmp_path / "here", tmp_path)

        for run_folder, target in ((bucket / "starter", bucket), (tmp_path / "here", tmp_path)):
            assert sdoh("export", run_folder, "--to", "patients", "-o", target / "patients.csv")[0] == 0
        assert (bucket / "patients.csv").read_text() == (tmp_path / "patients.csv").read_text()

    def test_a_worker_node_is_killed_and_not_replaced(self, cluster, bucket, many_notes, head_model, tmp_path):
        out = bucket / "killed"
        job = cluster.submit("score.py", bucket / "many", "-o", out, "--model", head_model)
        before = cluster.head.received_bytes()
        kill_a_scoring_node(cluster, job, out)
        job.finish()
        through_the_head = cluster.head.received_bytes() - before
        assert_same_run(out, many_notes / "out", tmp_path)
        assert through_the_head < sum(path.stat().st_size for path in many_notes.glob("*.csv"))

    def test_mistakes_stop_a_job_before_it_writes(self, cluster, bucket, notes):
        shutil.copy(notes, cluster.head.disk)
        out = bucket / "refused"
        jobs = {
            "cannot see the input /tmp/notes.csv": ["/tmp/notes.csv", "-o", out],
            "the cluster can hold 6": [bucket / "notes.csv", "-o", out, "--actors", 7],
            "Ray deletes a job's working folder": [bucket / "notes.csv", "-o", "out"],
        }
        for message, arguments in jobs.items():
            assert message in cluster.submit("score.py", *arguments).refusal()
        assert not out.exists()

    def test_of_two_writers_on_s3_the_first_stops(self, bucket):
        with Output.open(bucket / "raced") as first:
            first.begin({"sources": {}})
            with Output.open(bucket / "raced") as second:
                second.begin({"sources": {}})
            with pytest.raises(sdoh_ray.UserError, match="Another run"):
                first.finish({})

    def test_an_empty_folder_on_s3_is_vacant(self, bucket, notes, tiny, sdoh):
        for name, command in {"made": ["bundle", tiny], "made-too": ["score", notes, "--model", tiny]}.items():
            bucket.fs.call_s3("put_object", Bucket="bucket", Key=f"{name}/")  # as a store's console does
            assert sdoh(*command, "-o", bucket / name)[0] == 0
        assert "already holds" in sdoh("bundle", tiny, "-o", bucket / "made")[2]
        assert "something other" in sdoh("score", notes, "-o", bucket / "made")[2]

    def test_a_missing_bucket_and_wrong_credentials_are_one_line_errors(self, bucket, notes, monkeypatch):
        assert "no bucket" in run("score", notes, "-o", "s3://missing/out", status=2).stderr
        assert "no bucket" in run("bundle", "starter", "-o", "s3://missing/out", status=2).stderr
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "credentials" in run("score", bucket / "notes.csv", "-o", bucket / "out", status=2).stderr


def test_a_run_that_a_lost_node_stalls_goes_on_with_what_is_left(cluster, bucket, many_notes, head_model, tmp_path):
    impatient = "import sdoh_ray.batch.stall as stall; stall.STALL_SECONDS, stall.STALL_WAITS = 0.2, 0; import score"
    out = bucket / "stalled"
    job = cluster.submit("-c", impatient, bucket / "many", "-o", out, "--model", head_model, "--actors", 6)
    kill_a_scoring_node(cluster, job, out)
    job.finish()
    assert sum("plan" in json.loads(path.read_text()) for path in (out / "state").iterdir()) == 2
    assert_same_run(out, many_notes / "out", tmp_path)


def test_a_stopped_job_resumes_with_a_model_on_s3(cluster, bucket, many_notes, tiny_cascade, sdoh, tmp_path):
    assert sdoh("bundle", tiny_cascade, "-o", bucket / "cascade")[0] == 0
    out = bucket / "resumed"
    command = ["score.py", bucket / "many", "-o", out, "--model", bucket / "cascade", "--actors", 1]
    job = cluster.submit(*command)
    job.until(lambda: commits(out) > 1)
    job.stop()
    assert not (out / "run.json").exists()
    kept = set((out / "notes").iterdir())
    cluster.submit(*command).finish()
    assert kept & set((out / "notes").iterdir())
    assert_same_run(out, many_notes / "out", tmp_path)


def test_crossval_spreads_its_folds_and_equals_a_local_run(cluster, bucket, labelled, tmp_path):
    options = ["--preset", "tiny", "--set", "epochs=4", "--folds", 2, "--repeats", 1]
    job = cluster.submit("crossval.py", bucket / "labelled.csv", "-o", bucket / "cv", *options)
    job.finish()
    assert job.nodes_of("actors", is_trainer) == addresses(cluster)
    run("crossval", labelled, "-o", tmp_path / "here", *options)
    there = fetched(bucket / "cv", tmp_path / "there")
    assert not files_below(bucket / "cv/checkpoints")
    on_cluster, here = (pq.read_table(folder / "predictions.parquet") for folder in (there, tmp_path / "here"))
    assert len(set(here["predicted"].to_pylist())) > 3
    assert on_cluster.select(["row", "fold", "predicted"]) == here.select(["row", "fold", "predicted"])


def test_featurize_and_ablate_share_a_cache_on_s3(cluster, bucket):
    data, cache = bucket / "labelled.csv", bucket / "features"
    cluster.submit("featurize.py", data, "-o", cache, "--features", "pos").finish()
    computed = sorted(cache.glob("*/*.parquet"))
    options = ["--preset", "tiny", "--set", "epochs=1", "--set", f"feature_cache={cache}", "--seeds", 1]
    cluster.submit("ablate.py", data, "-o", bucket / "ablation", *options, "--features", "pos").finish()
    assert (bucket / "ablation/runs.csv").read_text().splitlines()[1].startswith("pos,")
    assert computed
    assert sorted(cache.glob("*/*.parquet")) == computed


def test_evaluate_labels_on_the_workers(cluster, bucket, labelled, head_model, tiny_cascade, sdoh, tmp_path):
    job = cluster.submit(
        "-m", "sdoh_ray", "evaluate", bucket / "labelled.csv", "-o", bucket / "report", "--model", head_model
    )
    job.finish()
    assert job.nodes_of("actors", lambda actor: "Labelling" in actor["class_name"]) & addresses(cluster)
    sdoh("evaluate", labelled, "-o", tmp_path / "report", "--model", tiny_cascade)
    there, here = (json.loads((folder / "report/metrics.json").read_text()) for folder in (bucket, tmp_path))
    assert there["labels"] == here["labels"]


def test_a_machine_outside_the_cluster_is_told_to_submit_a_job(cluster, bucket, tmp_path):
    laptop = Node(tmp_path)
    command = ["sdoh", "score", str(bucket / "notes.csv"), "-o", "out", "--address", f"{cluster.head.ip}:6379"]
    with laptop.run(command, {}):
        assert laptop.process.wait(300) == 2
    assert "ray job submit" in (laptop.disk / "log").read_text()


def test_training_mistakes_stop_a_job_at_once(cluster, bucket):
    command = ["train.py", bucket / "labelled.csv", "--preset", "tiny"]
    assert "cannot see the checkpoint folder" in cluster.submit(*command, "-o", "/tmp/trained").refusal()
    assert "the cluster can hold" in cluster.submit(*command, "-o", bucket / "big", "--workers", 50).refusal()


def test_workers_find_a_template_by_its_relative_path(labelled, tmp_path):
    (tmp_path / "own.jinja").write_text("Chart says: {{ text }}")
    settings = ["--set=template=own.jinja", "--set=epochs=1", "--set=layers=1"]
    run("train", labelled, "-o", "model", "--preset", "tiny-llama", *settings, cwd=tmp_path)
    assert "Chart says:" in sdoh_ray.load(tmp_path / "model").labeller.config.before


def test_zero3_across_nodes_survives_a_killed_node(cluster, bucket, labelled, notes, sdoh, tmp_path):
    cluster.head.stock(Pretrained.pin(load_settings("tiny-llama").base))
    settings = ["deepspeed=true", "keep_best=loss", "learning_rate=4e-3", "epochs=3"]
    options = ["--preset", "tiny-llama", "--workers", 2, *(f"--set={setting}" for setting in settings)]
    model = bucket / "llama"
    job = cluster.submit("train.py", bucket / "labelled.csv", "-o", model, *options, env="jobs/env-llm.yaml")

    def has_checkpoint():
        snapshots = bucket.glob("llama.checkpoints/*/checkpoint_manager_snapshot.json")
        return any("checkpoint_2" in snapshot.read_text() for snapshot in snapshots)

    job.until(has_checkpoint)
    first = addresses(cluster)
    assert job.nodes_of("actors", is_trainer) == first
    cluster.kill(cluster.workers[0])
    cluster.add_workers(1)  # as KubeRay or an autoscaler would
    printed = job.finish()
    assert job.nodes_of("actors", is_trainer) == first | addresses(cluster)
    assert printed.count("Step 1 of") == 1
    assert not files_below(bucket / "llama.checkpoints")

    def losses(table):
        return [float(line.split()[1]) for line in table.splitlines() if line[:2] in ("1 ", "2 ", "3 ")]

    unbroken = run("train", labelled, "-o", tmp_path / "llama", *options).stdout
    assert len(losses(printed)) == 3
    assert losses(printed) == pytest.approx(losses(unbroken), abs=0.002)
    texts = pa.array([row["text"] for row in note_rows(50, sentences=1)])
    there, here = (sdoh_ray.load(folder).labeller.scores(texts) for folder in (model, tmp_path / "llama"))
    assert there == pytest.approx(here, abs=0.01)


def test_serve_deploy(cluster, notes, sdoh, tmp_path):
    for node in cluster.workers:  # as cluster/Dockerfile does
        node.stock(sdoh_ray.load("starter").labeller.config.base)
    cluster.client("serve", "deploy", "serve/cpu.yaml")

    def application():
        return cluster.get("/api/serve/applications/")["applications"]["sdoh"]

    poll(lambda: application()["status"] not in ("NOT_STARTED", "DEPLOYING"))
    assert application()["status"] == "RUNNING", application()["message"]
    stages = [application()["deployments"][name] for name in ("Gate", "Labeller")]
    assert {replica["node_ip"] for stage in stages for replica in stage["replicas"]} <= addresses(cluster)

    sdoh("score", notes, "-o", tmp_path / "out")
    body = {"notes": [{"note_id": row["note_id"], "text": row["text"]} for row in note_rows(120)]}
    key = {"Authorization": f"Bearer {ENVIRONMENT['SDOH_API_KEY']}"}
    for address in {cluster.head.ip, *(replica["node_ip"] for stage in stages for replica in stage["replicas"])}:
        url = f"http://{address}:8000/v1/score"
        assert requests.post(url, json=body, timeout=120).status_code == 401
        answer = requests.post(url, json=body, headers=key, timeout=120)
        assert rows(answer) == sorted(read_rows(tmp_path / "out/findings", *COLUMNS))
    cluster.client("serve", "shutdown", "--yes")


def test_an_autoscaler_with_no_workers_up_is_asked_for_them(bucket, tiny_cascade, notes, sdoh, tmp_path):
    """Ray's real autoscaler, with its provider for tests: that starts nodes beside the head, with pretended GPUs."""
    groups = {"ray.head.default": ({"CPU": 0}, 0), "cpu": ({"CPU": 2}, 1), "gpu": ({"CPU": 2, "GPU": 1}, 1)}
    with Cluster(tmp_path) as cluster:
        config = {
            "cluster_name": "elastic",
            "max_workers": 3,
            "idle_timeout_minutes": 5,
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{kind}_commands": [] for kind in ("worker_setup", "worker_start_ray")},
            "provider": {
                "type": "fake_multinode",
                "gcs_address": f"{cluster.head.ip}:6379",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": {
                name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
                for name, (resources, most) in groups.items()
            },
        }
        (cluster.head.home / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
        shutil.copytree(tiny_cascade, cluster.head.disk / "model")
        cluster.start("--autoscaling-config=/tmp/home/ray_bootstrap_config.yaml", RAY_FAKE_CLUSTER="1")

        # As in a RayJob, the scripts are those on the nodes.
        train = [ROOT / "jobs/train.py", bucket / "labelled.csv", "--preset", "tiny", "--set", "gpus_per_worker=1"]
        refusal = cluster.submit(*train, "-o", bucket / "two-gpus", "--workers", 2, env=None).refusal()
        assert "2 workers of 1 GPU each, and the cluster can hold 1" in refusal
        assert len(cluster.alive()) == 1

        arguments = [bucket / "notes.csv", "-o", bucket / "elastic", "--model", "/tmp/model"]
        cluster.submit(ROOT / "jobs/score.py", *arguments, env=None).finish()
        assert any("GPU" in node["resources_total"] for node in cluster.list("nodes"))
    sdoh("score", notes, "-o", tmp_path / "here", "--model", tiny_cascade)
    assert_same_run(bucket / "elastic", tmp_path / "here", tmp_path)
