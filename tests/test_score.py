"""`sdoh score` in one process: its output, its accounting and its refusals."""

import errno
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from support import labelled_rows, note_rows, read_rows, write_csv

import sdoh_ray
from sdoh_ray.batch import output, run, steps
from sdoh_ray.data.notes import MAX_NOTE_CHARACTERS, Reading
from sdoh_ray.errors import SentenceError
from sdoh_ray.sentences import sentence_table

COLUMNS = ["note_id", "start", "end", "sentence", "category", "attribute", "adverse", "score", "patient_id", "date"]


def summary(folder):
    return json.loads((folder / "run.json").read_text())


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*.*[nt]")}


@pytest.fixture
def score(sdoh, tiny_cascade, tmp_path):
    return lambda *arguments: sdoh("score", "--model", tiny_cascade, "-o", tmp_path / "out", *arguments)


@pytest.fixture
def expected(tiny_cascade):
    model = sdoh_ray.load(tiny_cascade)
    return lambda rows: sorted(
        (r["note_id"], f.start, f.category, f.score) for r in rows for f in model.score(r["text"])
    )


def found(folder):
    return sorted(read_rows(folder / "findings", "note_id", "start", "category", "score"))


def test_the_output_has_the_findings_of_the_python_api(score, expected, notes, tmp_path):
    status, printed, _ = score(notes)
    out = tmp_path / "out"
    assert (status, found(out)) == (0, expected(note_rows(120)))
    assert list(read_rows(out / "findings")[0]) == COLUMNS
    assert read_rows(out / "notes", "note_id", "patient_id", "sentences")[0] == ("0000", "000", 8)
    assert read_rows(out / "rejected") == []
    counts = [summary(out)[name] for name in ("notes_read", "notes_scored", "notes_rejected", "sentences", "findings")]
    assert counts == [120, 120, 0, 960, len(found(out))]
    assert list(summary(out)["stages"]) == ["split", "screen", "gate", "labeller"]
    assert "Scored 120 notes" in printed


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.none() | st.lists(st.text() | st.just(" She is homeless.\r\n")).map("".join), max_size=6))
def test_offsets_and_counts_hold_for_any_text(tiny, texts):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = [json.dumps({"note_id": str(number), "text": text}) for number, text in enumerate(["", *texts])]
        (folder / "notes.jsonl").write_text("\n".join(lines))
        result = run.score([name + "/notes.jsonl"], name + "/out", sdoh_ray.load(tiny), Reading())
        notes, rejected, findings = (read_rows(folder / "out" / table) for table in ("notes", "rejected", "findings"))
    assert result["notes_read"] == len(lines) == len({row["note_id"] for row in notes + rejected})
    assert result["findings"] == len(findings) == sum(note["findings"] for note in notes)
    assert all(texts[int(f["note_id"]) - 1][f["start"] : f["end"]] == f["sentence"] for f in findings)


@pytest.mark.parametrize("error", [ValueError, SentenceError])
def test_a_bad_note_is_rejected_alone_and_never_quoted(error, score, expected, tmp_path, monkeypatch):
    rows = note_rows(20)
    wanted = expected(rows[:3] + rows[4:7] + rows[8:])
    rows[3]["text"], rows[7]["text"] = "Secret poison.", "x" * (MAX_NOTE_CHARACTERS + 1)
    split = steps.split_notes

    def brittle(texts, *rest):
        if "Secret poison." in texts:
            raise error("cannot split: Secret poison.")
        return split(texts, *rest)

    monkeypatch.setattr(steps, "split_notes", brittle)
    status, *printed = score(write_csv(tmp_path / "notes.csv", rows))
    assert (status, found(tmp_path / "out")) == (3, wanted)
    assert read_rows(tmp_path / "out" / "rejected", "note_id", "row", "reason") == [
        ("0003", 5, f"scoring failed ({error.__name__})"),
        ("0007", 9, "longer than the limit of 1,000,000 characters"),
    ]
    assert f"The first: scoring failed ({error.__name__})." in printed[0]
    assert "Secret" not in "".join(printed)


def test_repeated_and_missing_ids_lose_nothing(score, tmp_path):
    rows = [{"note_id": note_id, "text": "She is homeless."} for note_id in ("7", "7", "")]
    score(write_csv(tmp_path / "notes.csv", rows))
    assert read_rows(tmp_path / "out" / "findings", "note_id") == [("7",), ("7",), ("notes.csv:4",)]


def test_no_text_keeps_every_sentence_out(score, notes, tmp_path):
    score(notes, "--no-text")
    rows = [row for table in output.TABLES for row in read_rows(tmp_path / "out" / table)]
    assert len(rows) > 200
    assert not any(row.get("sentence") or row.get("text") for row in rows)


def test_a_finished_run_is_left_as_it_is(score, notes, tmp_path):
    score(notes)
    before = snapshot(tmp_path / "out")
    assert score(notes)[0] == 0
    assert snapshot(tmp_path / "out") == before


def test_new_files_are_added(score, expected, tmp_path):
    rows, export = note_rows(30), tmp_path / "export"
    export.mkdir()
    write_csv(export / "monday.csv", rows[:20])
    score(export)
    write_csv(export / "a-tuesday.csv", rows[20:])
    score(export)
    assert found(tmp_path / "out") == expected(rows)
    assert summary(tmp_path / "out")["stages"]["split"]["sentences"] == 30 * 8


def test_it_refuses_to_mix(score, tiny, tmp_path):
    notes = write_csv(tmp_path / "notes.csv", note_rows(5))
    score(notes)
    before = snapshot(tmp_path / "out")
    assert "another model" in score(notes, "--model", tiny)[2]
    assert "sentences=False" in score(notes, "--sentences")[2]
    assert "left the input" in score(shutil.copy(notes, tmp_path / "moved.csv"))[2]
    notes.write_text(notes.read_text().replace("0003", "0033"))
    assert "has changed" in score(notes)[2]
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("writes", range(1, 16))
def test_a_disk_that_fills_at_any_write_leaves_a_run_that_resumes(
    score, expected, notes, tmp_path, monkeypatch, writes
):
    write, room = output.write_whole, iter(range(writes, -1, -1))

    def filling(path, *arguments, **options):
        if next(room) == 0:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        write(path, *arguments, **options)

    monkeypatch.setattr(run, "BLOCK_CHARACTERS", 9000)
    monkeypatch.setattr(run, "COMMIT_SECONDS", 0)
    with monkeypatch.context() as full:
        full.setattr(output, "write_whole", filling)
        status, _, error = score(notes)
    assert status == 2
    assert "No space left on device" in error
    assert not (tmp_path / "out" / "run.json").exists()
    assert score(notes)[0] == 0
    assert found(tmp_path / "out") == expected(note_rows(120))
    assert len(read_rows(tmp_path / "out" / "notes")) == summary(tmp_path / "out")["notes_read"] == 120


def test_a_second_run_is_locked_out(score, notes, tmp_path):
    with FileLock(tmp_path / "out" / "state" / ".lock"):
        status, _, error = score(notes)
    assert status == 2
    assert "Another run" in error


def test_on_a_store_without_locks_the_later_run_takes_over(tiny_cascade, expected, notes, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "BLOCK_CHARACTERS", 9000)
    monkeypatch.setattr(run, "COMMIT_SECONDS", 0)
    arguments = [str(notes)], f"memory://{tmp_path.name}/out", sdoh_ray.load(tiny_cascade), Reading()
    with pytest.raises(sdoh_ray.UserError, match="Another run"):
        run.score(*arguments, on_block=lambda tally: run.score(*arguments))
    store = run.locate(arguments[1])
    store.fs.get(store.path, str(tmp_path / "copy"), recursive=True)
    assert found(tmp_path / "copy") == expected(note_rows(120))


def test_the_audit_catches_a_gate_that_loses_too_much(sdoh, tiny, tiny_cascade, tmp_path):
    model = shutil.copytree(tiny_cascade, tmp_path / "strict")
    config = json.loads((model / "config.json").read_text())
    screen = sdoh_ray.load(model).gates["screen"]
    positives = [row["text"] for row in labelled_rows(200) if row["tags"]]
    config["gates"]["screen"] = float(np.median(screen.scores(pa.array(positives))))
    (model / "config.json").write_text(json.dumps(config))
    notes = write_csv(tmp_path / "notes.csv", note_rows(2000, sentences=40))
    printed = sdoh("score", notes, "--model", model, "-o", tmp_path / "gated", "--encoding", "ascii")[1]
    sdoh("score", notes, "--model", tiny, "-o", tmp_path / "all")
    gated = summary(tmp_path / "gated")
    lost = 1 - gated["findings"] / summary(tmp_path / "all")["findings"]
    # Twice the interval's reach: one run in twenty falls outside the interval itself.
    assert gated["audit"]["lost"] == pytest.approx(lost, abs=gated["audit"]["high"] - gated["audit"]["low"])
    assert gated["audit"]["high"] - gated["audit"]["low"] < 0.2
    assert f"sdoh cascade --labeller {model} --notes {notes} -o recalibrated --encoding ascii --budget 0.01" in printed
    texts = [note["text"] for note in note_rows(2000, sentences=40)]
    assert gated["findings"] == len(sdoh_ray.load(model).find(sentence_table(texts)))


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "There is no file"),
        ("note_id,body\n1,Secret.\n", "no column named 'text'"),
        ("text\nSecret.\n", "note_id"),
    ],
)
def test_bad_input_is_a_one_line_error_and_writes_nothing(score, tmp_path, content, message):
    if content:
        (tmp_path / "notes.csv").write_text(content)
    status, _, error = score(tmp_path / "notes.csv")
    assert (status, error.count("\n")) == (2, 1)
    assert message in error
    assert "Secret" not in error
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_else_is_left_alone(score, notes, tmp_path):
    (tmp_path / "out" / "findings").mkdir(parents=True)
    status, _, error = score(notes)
    assert status == 2
    assert "holds something other" in error
    assert [path.name for path in (tmp_path / "out").rglob("*")] == ["findings"]
