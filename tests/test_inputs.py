"""Tables of notes, in the forms that people and systems write them."""

import csv
import gzip
import json
import random
from datetime import date, datetime
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pytest
from inputs_support import HEADER, ROWS, as_csv, as_json_lines, outcomes, read, write
from upath import UPath

from sdoh_ray.data.files import find_sources
from sdoh_ray.data.notes import MAX_NOTE_CHARACTERS, Reading, read_notes
from sdoh_ray.errors import UserError


@pytest.fixture
def file(tmp_path):
    return partial(write, tmp_path)


FORMS = {
    "plain.csv": as_csv(),
    "quoted.CSV": as_csv(quoting=csv.QUOTE_ALL),
    "tabs.tsv": as_csv(delimiter="\t"),
    "semicolons.csv": "sep=;\r\n" + as_csv(delimiter=";"),
    "pipes.csv": as_csv(delimiter="|"),
    "marked.csv": "\ufeff" + as_csv(header=(" Note ID", "PATIENT_ID ", "Date", "Text")),
    "wrapped-header.csv": as_csv(header=("Note\nID", "Patient\nID", "date", "text")),
    "titled.csv": 'Export of "notes, text, March\nText\n\n' + as_csv(),
    "empty-rows.csv": as_csv([(), ROWS[0], ("", "", "", ""), *ROWS[1:], ()]),
    "joined.csv": as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:]),
    "zipped.csv.gz": gzip.compress(as_csv().encode()),
    "lines.jsonl": "\ufeff\n" + as_json_lines(dict(zip(HEADER, row, strict=True)) for row in ROWS),
    "table.parquet": dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_notes(file, name):
    path = file(name, FORMS[name])
    assert read(path) == ROWS
    (UPath("memory://forms") / name).write_bytes(path.read_bytes())
    assert read(f"memory://forms/{name}") == ROWS


@pytest.mark.parametrize("separator", ",\t;|")
def test_any_text_survives_a_file_of_many_blocks(file, separator):
    chance = random.Random(0)
    pieces = ['"', '""', "\r\n", "\n", "\r", ",", "\t", ";", "|", " ", "é", "😀", "word", "\u2028"]
    rows = [(f"{n:05}", "".join(chance.choices(pieces, k=chance.randrange(60)))) for n in range(3000)]
    sources = find_sources([file("a.csv", as_csv(rows, ("note_id", "text"), delimiter=separator))])
    tables = list(read_notes(sources, Reading(), block=10_000))
    assert len(tables) > 10
    assert [(row["note_id"], row["text"]) for row in pa.concat_tables(tables).to_pylist()] == rows


@pytest.mark.parametrize(
    "texts",
    [
        ['"I feel fine" she says.', "Married.", "Is 5'10\" tall."],
        ['"I feel fine', "Married.", "Retired."],
        ['"I feel fine', "Married.", '"So do I'],
        ['"I feel fine', "Married.", "Height 5'10\""],
    ],
)
def test_quote_marks_in_an_unquoted_tsv_are_text(file, texts):
    rows = [(str(n), text) for n, text in enumerate(texts)]
    assert outcomes(file("a.tsv", "note_id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in rows))) == rows


@pytest.mark.parametrize("last", ["Retired.", '"Retired."'])
def test_an_unclosed_quote_costs_only_its_own_row(file, last):
    path = file("a.csv", f'note_id,text\n1,Fine.\n2,"No car.\n3,Married.\n4,{last}\n5,"a\nb"\n6,"Cut sho')
    assert outcomes(path) == [
        ("1", "Fine."),
        ("2", None),
        ("3", "Married."),
        ("4", "Retired."),
        ("5", "a\nb"),
        ("6", None),
    ]
    assert read(path, "row") == [(2,), (3,), (4,), (5,), (6,), (8,)]


def test_pieces_of_a_broken_note_never_become_notes_or_ids(file):
    path = file("a.csv", 'note_id,text\n1,"Seen today.\nSmith, says "no" to it\nJones, at home."\n2,Married.\n')
    assert outcomes(path) == [("1", None), ("a.csv:3", None), ("a.csv:4", None), ("2", "Married.")]


def test_short_and_long_rows(file):
    path = file("a.csv", "note_id,text,date\n1,No car, no job,2024\n2,Married.\n3\nSmith lives alone\n,Fine.,,\n")
    assert outcomes(path) == [("1", None), ("2", "Married."), ("3", None), ("a.csv:5", None), ("a.csv:6", "Fine.")]


def test_spaces_after_separators(file):
    assert outcomes(file("a.csv", 'note_id, text\n1, "No car, no job."\n')) == [("1", "No car, no job.")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "1,Smith is homeless\n2,Smith has no car\n", "no column named 'text'"),
        ("a.csv", "id,text\n1,Smith\n", "no column named 'note_id'"),
        ("a.csv", "note_id,text,Text\n1,Smith,Smith\n", "two columns named 'text'"),
        ("a.csv", as_csv().encode("utf-16"), "--encoding"),
        ("a.csv.gz", "Smith is homeless", "not gzip"),
        ("a.csv.gz", gzip.compress(as_csv().encode())[:-20], "cut short"),
        ("a.jsonl", '[\n{"note_id": 1,\n"text": "Smith"}\n]', "not JSON Lines"),
        ("a.jsonl", '{"note_id": 1, "body": "Smith"}', "no column named 'text'"),
        ("a.parquet", "Smith is homeless", "Cannot read"),
        ("a.parquet", "", "Cannot read"),
        ("a.parquet", {"note_id": [1], "body": ["Smith"]}, "no column named 'text'"),
        ("a.xlsx", "Smith", "Cannot tell the format"),
    ],
    ids=range(12),
)
def test_an_unusable_file_is_a_clear_error_without_note_text(file, name, content, message):
    with pytest.raises(UserError, match=message) as error:
        read(file(name, content))
    assert "Sm" not in str(error.value)


def test_empty_files_hold_no_notes(file, tmp_path, caplog):
    file("a.csv", ""), file("b.csv", "note_id,text\n"), file("c.jsonl", "\n")
    assert read(tmp_path) == []
    assert "a.csv is empty" in caplog.text


def test_encodings(file):
    text = "note_id,text\n1,Café.\n2,Fine.\n"
    path = file("a.csv", text.encode("cp1252"))
    assert outcomes(path) == [("1", None), ("2", "Fine.")]
    assert "--encoding" in read(path, "reason")[0][0]
    for encoding in ("cp1252", "utf-16"):
        assert outcomes(file("a.csv", text.encode(encoding)), encoding=encoding) == [("1", "Café."), ("2", "Fine.")]
    with pytest.raises(UserError, match="no encoding"):
        read(file("a.txt", "Fine."), encoding="ansi-ish")


def test_bad_json_lines_are_rejected_one_by_one(file):
    lines = ['{"note_id": 1, "te', "[]", '{"note_id": 1.50, "text": "Fine."}', '{"note_id": "b", "text": null}']
    lines += ['{"note_id": "c", "text": ["x"]}', '{"note_id": "d", "text": "\\ud83d"}']
    lines += [json.dumps({"note_id": "e", "text": "x" * (MAX_NOTE_CHARACTERS + 1)})]
    assert outcomes(file("a.ndjson", "\n".join(lines))) == [
        ("a.ndjson:1", None),
        ("a.ndjson:2", None),
        ("1.50", "Fine."),
        *((name, None) for name in "bcde"),
    ]


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (2**62 + 1, "4611686018427387905"),
        (120.0, "120"),
        (1e16, "10000000000000000"),
        (Decimal("120.0000000000"), "120"),
        (b"007", "007"),
        (b"\x00\xff\x10", "00ff10"),
    ],
)
def test_parquet_ids_of_any_type(file, value, written):
    path = file("a.parquet", {"note_id": [value], "patient_id": [value], "text": [b"Caf\xc3\xa9"]})
    assert read(path) == [(written, written, None, "Café")]


def test_bad_bytes_in_parquet_cost_one_row(file):
    texts = pa.array([b"Caf\xe9", b"Fine."]).view(pa.string())
    assert outcomes(file("a.parquet", {"note_id": [1, 2], "text": texts})) == [("1", None), ("2", "Fine.")]


def test_omop_note_table(file):
    note = {"NOTE_ID": [5], "PERSON_ID": [9], "NOTE_DATE": [date(2024, 1, 5)], "NOTE_TITLE": ["t"], "NOTE_TEXT": ["a"]}
    path = file("NOTE.parquet", note | {"NOTE_DATETIME": [datetime(2024, 1, 5, 10, 30)]})
    assert read(path) == [("5", "9", "2024-01-05", "a")]
    assert read(path, "date", date_column="note_datetime") == [("2024-01-05 10:30:00",)]
    with pytest.raises(UserError, match="no column named 'mrn'"):
        read(path, patient_column="MRN")


def test_rows_that_are_sentences_need_no_ids(file):
    assert outcomes(file("a.tsv", "text\nNo car, no job.\n"), sentences=True) == [("a.tsv:2", "No car, no job.")]
