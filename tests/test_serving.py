"""`sdoh serve`, as a client and an operator see it."""

import csv
import http.client
import ipaddress
import json
import os
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest
from serving_support import COLUMNS, KEY, replicas, rows, sdoh_serve
from support import note_rows, read_rows, wait_for, write_csv

import sdoh_ray
from sdoh_ray.serving import schema
from sdoh_ray.serving.access import check_host

SECRET = "Zebulon"


@pytest.fixture(scope="module")
def ray_folder():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short enough for Ray's sockets
        yield Path(folder)


@pytest.fixture(scope="module")
def server(tiny_cascade, ray_folder):
    with sdoh_serve(tiny_cascade, RAY_TMPDIR=str(ray_folder)) as client:
        yield client


def batch_rows(sdoh, model, notes, folder):
    assert sdoh("score", notes, "-o", folder, "--model", model)[0] == 0
    found = sorted(read_rows(folder / "findings", *COLUMNS))
    assert found
    return found


def test_findings_equal_a_batch_runs_in_small_and_large_requests(server, tiny_cascade, sdoh, tmp_path):
    notes = note_rows(300, sentences=12)
    notes[1]["text"] = "Seen today 🙂.\r\nShe is\r\nhomeless.\r\n\r\nHe is widowed."
    notes[2]["text"] = " ".join(note["text"] for note in note_rows(700, seed=5))  # many calls to each stage
    expected = batch_rows(sdoh, tiny_cascade, write_csv(tmp_path / "notes.csv", notes), tmp_path / "out")

    response = server.score(notes)
    assert rows(response) == expected
    assert [result["note_id"] for result in response.json()["results"]] == [note["note_id"] for note in notes]
    fingerprint = json.loads((tmp_path / "out/run.json").read_text())["model_fingerprint"]
    assert response.json()["model"] == response.headers["X-Model-Fingerprint"] == fingerprint
    schema.Scored.model_validate_json(response.content)

    with ThreadPoolExecutor(16) as threads:
        each = threads.map(lambda note: rows(server.score([note])), notes[:100])
    assert sorted(row for some in each for row in some) == [row for row in expected if row[0] < "0100"]


def test_classify_equals_the_python_api(server, tiny_cascade):
    sentences = ["She is homeless. He is widowed.", "", " ", "He has a cough.", "Pt was laid off."]
    expected = sdoh_ray.load(tiny_cascade).classify(sentences)
    assert any(expected)
    assert server.classify(*sentences).json()["results"] == [
        {"findings": [asdict(finding) | {"score": pytest.approx(finding.score, abs=2e-4)} for finding in some]}
        for some in expected
    ]


def test_empty_requests_and_odd_ids(server):
    assert server.score([]).json()["results"] == []
    assert server.score([{"note_id": 7, "text": ""}, {"text": "..."}]).json()["results"] == [
        {"note_id": "7", "findings": []},
        {"note_id": None, "findings": []},
    ]


def test_only_what_the_gates_pass_reaches_the_labeller(server):
    def counts():
        return [
            server.metric("sdoh_stage_sentences_total", stage="screen"),
            server.metric("sdoh_call_seconds_count", deployment="labeller"),
            server.metric("sdoh_stage_passed_total", stage="gate"),
            server.metric("sdoh_findings_total", category="housing"),
            server.metric("sdoh_request_seconds_count", route="/v1/classify", status="200"),
        ]

    before = counts()
    assert rows(server.classify("He has a cough.", "She takes aspirin.")) == []
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 0, 0, 0, 1]
    assert len(rows(server.classify("She is homeless."))) == 1
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("score", {"notes": [{"text": [SECRET]}]}, 422, "notes.0.text"),
        ("score", {"notes": [{SECRET: SECRET}]}, 422, "required"),
        ("score", {"notes": [{"text": SECRET + "\ud800"}]}, 422, "unicode"),
        ("score", {"notes": [{"text": SECRET * 150_000}]}, 422, "1000000"),
        ("score", {"notes": [{"text": SECRET}] * 1001}, 422, "1000"),
        ("score", {"notes": [{"text": SECRET * 100_000}] * 7}, 413, "Too Large"),
        ("classify", {"sentences": [SECRET * 1500]}, 422, "10000"),
        ("classify", {"sentences": [SECRET] * 10_001}, 422, "10000"),
        ("classify", {"sentences": SECRET}, 422, "list"),
        ("classify", b'{"sentences": ["Zebulon', 422, "JSON"),
        ("classify", b'{"sentences": ["Zebulon\xff"]}', 400, "parsing"),
    ],
)
def test_a_bad_request_is_explained_without_its_text(server, path, body, status, says):
    response = server.send("POST", f"/v1/{path}", data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert says in response.text
    assert SECRET not in response.text
    assert response.headers["X-Model-Fingerprint"]


def test_a_missing_content_type_is_named(server):
    response = server.send("POST", "/v1/classify", "text/plain", data='{"sentences": []}')
    assert (response.status_code, "Content-Type" in response.text) == (422, True)


def test_a_body_of_unstated_length_is_limited_too(server):
    assert server.send("POST", "/v1/score", data=iter([b" " * 2**20] * 5)).status_code == 413


def test_the_key_guards_all_but_health_and_the_pages(server):
    for key in ("", "another-key-of-some-length"):
        stranger = replace(server, key=key)
        assert stranger.classify("She is homeless.").status_code == 401
        assert stranger.send("POST", "/v1/score", data="{").status_code == 401
        assert stranger.get("/metrics").status_code == 401
    assert [stranger.get(path).status_code for path in ("/", "/docs", "/openapi.json")] == [200] * 3
    assert stranger.get("/healthz").json()["stages"] == dict.fromkeys(("ingress", "gate", "labeller"), "ready")


def test_every_port_is_on_loopback(server):
    assert replicas(server.process.pid, "Labeller")
    hosts = {
        ipaddress.ip_address(connection.laddr.ip)
        for child in psutil.Process(server.process.pid).children(recursive=True)
        if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        for connection in child.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts


def test_no_note_text_or_key_reaches_logs_or_metrics(server, ray_folder):
    assert server.score([{"note_id": SECRET, "text": f"She is homeless, said {SECRET}."}]).ok
    assert SECRET not in server.get("/metrics").text
    logs = [path for path in ray_folder.glob("ray/session_latest/logs/**/*") if path.is_file()]
    assert any("replica" in path.name for path in logs)
    for word in (SECRET, "is homeless", KEY):
        assert [path.name for path in logs if word.encode() in path.read_bytes()] == []


def check_clean_stop(server, stop):
    """A request is held in flight, by sending half of its body, until the service says that it is stopping."""
    body = json.dumps({"sentences": ["She is homeless."]}).encode()
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", "Content-Length": len(body)}
    connection.request("POST", "/v1/classify", body[:9], headers)
    expected = [server.classify("She is homeless.").json() for _ in range(3)][-1]
    children = psutil.Process(server.process.pid).children(recursive=True)

    stop()
    wait_for(lambda: server.get("/healthz").status_code == 503)
    assert server.classify("He is married.").headers["Retry-After"]
    connection.send(body[9:])
    assert json.load(connection.getresponse()) == expected
    assert server.process.wait(120) == 0
    assert "Traceback" not in server.process.stdout.read()
    wait_for(lambda: not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE])


def test_sigterm_finishes_the_requests_in_flight(server):
    """It must be the last test to use `server`."""
    check_clean_stop(server, server.process.terminate)


def test_a_llama_labeller_equals_a_batch_run_and_stops_on_ctrl_c(two_step, notes, sdoh, tmp_path):
    expected = batch_rows(sdoh, two_step, notes, tmp_path / "out")
    with sdoh_serve(two_step) as server, notes.open(newline="") as file:
        assert rows(server.score(list(csv.DictReader(file)))) == expected
        check_clean_stop(server, lambda: os.killpg(server.process.pid, signal.SIGINT))


def test_it_will_not_start_exposed_without_a_good_key(sdoh, tiny, monkeypatch):
    for key, says in (("", "needs an API key"), ("short", "at least 16")):
        monkeypatch.setenv("SDOH_API_KEY", key)
        status, _, errors = sdoh("serve", "--model", tiny, "--host", "0.0.0.0")
        assert status == 2
        assert says in errors


def test_only_loopback_does_without_a_key():
    for host in ("127.0.0.1", "::1", "localhost"):
        check_host(host, None)
    for host in ("::", "", None, "192.0.2.1", "localhost.example"):
        check_host(host, b"digest")
        with pytest.raises(sdoh_ray.UserError, match="API key"):
            check_host(host, None)


def test_a_taken_port_is_a_clear_error(sdoh, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = sdoh("serve", "--model", tiny, "--port", taken.getsockname()[1])
    assert status == 2
    assert "Change --port" in errors
