"""`sdoh export`, on a real run and on runs with chosen findings."""

import csv
import json
import re
import sqlite3
from collections import defaultdict
from html import unescape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FACTS, read_rows
from upath import UPath

from sdoh_ray.batch.exports.dates import first_and_last, is_day_first
from sdoh_ray.cli.main import main
from sdoh_ray.data.labelled import read_examples
from sdoh_ray.labels import SDOH, Tag

NOTE_NLP = """CREATE TABLE note_nlp (
    note_nlp_id INTEGER NOT NULL UNIQUE CHECK (note_nlp_id BETWEEN 1 AND 2147483647),
    note_id INTEGER NOT NULL CHECK (note_id BETWEEN -2147483648 AND 2147483647),
    section_concept_id INTEGER,
    snippet TEXT CHECK (length(CAST(snippet AS BLOB)) <= 250),
    "offset" TEXT CHECK (length("offset") <= 50),
    lexical_variant TEXT NOT NULL CHECK (length(CAST(lexical_variant AS BLOB)) <= 250),
    note_nlp_concept_id INTEGER,
    note_nlp_source_concept_id INTEGER,
    nlp_system TEXT CHECK (length(nlp_system) <= 250),
    nlp_date TEXT NOT NULL CHECK (nlp_date IS date(nlp_date)),
    nlp_datetime TEXT CHECK (nlp_datetime IS datetime(nlp_datetime)),
    term_exists TEXT CHECK (length(term_exists) <= 1),
    term_temporal TEXT CHECK (length(term_temporal) <= 50),
    term_modifiers TEXT CHECK (length(term_modifiers) <= 2000)
) STRICT"""


def score(folder, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["score", *map(str, arguments), "-o", str(folder)])
    return folder


@pytest.fixture(scope="module")
def scored(tmp_path_factory, notes, tiny):
    return score(tmp_path_factory.mktemp("exports") / "out", notes, "--model", tiny)


@pytest.fixture
def chosen(scored, tmp_path):
    """Makes a run with the given findings, each in a part and a note of its own unless `together`."""

    def make(*findings, negatives=(), together=False):
        def rows(given):
            usual = {"patient_id": "p", "start": 5, "sentence": "Has a toddler.", "category": "parent", "score": 0.9}
            return [usual | {"note_id": str(number), "end": 19} | row for number, row in enumerate(given)]

        folder = tmp_path / "chosen"
        for table, given in {"findings": findings, "notes": findings or [{}], "negatives": negatives}.items():
            (folder / table).mkdir(parents=True)
            schema = pq.read_table(scored / table).schema
            for number, part in enumerate([rows(given)] if together else [[], *([row] for row in rows(given))]):
                pq.write_table(pa.Table.from_pylist(part, schema), folder / table / f"part-{number}.parquet")
        summary = json.loads((scored / "run.json").read_text())
        summary |= {"findings": len(findings), "notes_scored": len(findings) or 1}
        (folder / "run.json").write_text(json.dumps(summary | {"thresholds": dict.fromkeys(SDOH.categories, 0.5)}))
        return folder

    return make


@pytest.fixture
def export(sdoh, tmp_path):
    """Returns a page's text or a CSV's rows, and keeps the file and the command's words."""

    def call(run, kind, *options, status=0):
        call.path = tmp_path / f"{len(list(tmp_path.iterdir()))}.{'html' if kind == 'html' else 'csv'}"
        code, out, err = sdoh("export", run, "--to", kind, "-o", call.path, *options)
        call.said = out + err
        assert code == status, call.said
        if status:
            assert not call.path.exists()
            assert not list(tmp_path.glob(".*"))
            return None
        with call.path.open(newline="", encoding="utf-8-sig") as file:
            return file.read() if kind == "html" else list(csv.DictReader(file))

    return call


def tag(finding):
    return Tag(finding["category"], finding["attribute"], None).name


def load_omop(rows):
    database = sqlite3.connect(":memory:")
    database.execute(NOTE_NLP)
    assert list(rows[0]) == [column[1] for column in database.execute("PRAGMA table_info(note_nlp)")]
    values = [[cell or None for cell in row.values()] for row in rows]
    database.executemany(f"INSERT INTO note_nlp VALUES ({', '.join('?' * 14)})", values)
    return database.execute('SELECT note_id, "offset", lexical_variant, term_modifiers FROM note_nlp').fetchall()


def test_patients_sum_up_the_findings(scored, export):
    groups = defaultdict(list)
    for finding in read_rows(scored / "findings"):
        groups[finding["patient_id"], finding["category"]].append(finding)
    rows = export(scored, "patients")
    assert len(rows) > 50
    assert [(row["patient_id"], row["category"]) for row in rows] == sorted(groups)
    for row in rows:
        found = groups[row["patient_id"], row["category"]]
        assert (int(row["findings"]), int(row["notes"])) == (len(found), len({f["note_id"] for f in found}))
        assert row["any_adverse"] == str(any(f["adverse"] for f in found)).lower()
        assert (row["first_date"], row["last_date"]) == (min(f["date"] for f in found), max(f["date"] for f in found))
        best = max(f["score"] for f in found)
        assert (row["note_id"], row["sentence"], best) in [(f["note_id"], f["sentence"], f["score"]) for f in found]


def test_patients_says_what_it_cannot_tell(chosen, export):
    [row] = export(chosen({"date": "01/02/2024"}, {"date": "02/01/2024"}, {"patient_id": None}), "patients")
    assert (row["findings"], row["any_adverse"], row["first_date"], row["last_date"]) == ("2", "", "", "")
    assert row["adverse_findings"] == ""
    assert "1 findings are left out" in export.said
    assert "ambiguous" in export.said


def test_patients_needs_patient_ids(chosen, export):
    export(chosen({"patient_id": None}), "patients", status=2)
    assert "--patient-column" in export.said


@pytest.mark.parametrize(
    "ordered",
    [
        ("2023-12-31T23:00:00-05:00", "20240101", "2024/1/9", "2024-01-10 08:00:00"),
        ("12/31/2023 3:00 PM", "1/2/2024", "02/01/2024"),
        ("31.12.2023", "02.01.2024", "01.02.2024"),
        ("31-DEC-2023", "Jan 5, 2024", "06JAN2024:10:00:00", "1 February 2024"),
        ("01/01/2024", "02/02/2024"),
        ("any text",),
    ],
)
def test_dates_are_ordered_as_days(ordered):
    assert first_and_last(set(ordered), is_day_first(ordered)) == (ordered[0], ordered[-1])


@pytest.mark.parametrize(
    "dates", [("01/02/2024", "02/01/2024"), ("13/01/2024", "01/13/2024", "01/02/2024"), ("1/13/24", "2024-01-01")]
)
def test_ambiguous_dates_are_not_guessed(dates):
    assert first_and_last(dates, is_day_first(dates)) is None


def test_omop_loads_into_the_real_types(scored, export):
    loaded = load_omop(export(scored, "omop"))
    findings = read_rows(scored / "findings")
    assert sorted(row[:3] for row in loaded) == sorted(
        (int(f["note_id"]), str(f["start"]), f["sentence"]) for f in findings
    )


def test_omop_fits_awkward_sentences(chosen, export):
    run = chosen(
        {"sentence": "a" + "é" * 300, "category": "housing", "attribute": "poor", "adverse": True},
        {"sentence": '- says "no",\r\nthen\0', "note_id": "2147483647"},
    )
    assert load_omop(export(run, "omop")) == [
        (0, "5", "a" + "é" * 124, "category=housing;attribute=poor;adverse=true;score=0.9"),
        (2147483647, "7", 'says "no",\r\nthen ', "category=parent;score=0.9"),
    ]
    assert [row[2] for row in load_omop(export(run, "omop", "--no-text"))] == ["housing_poor", "parent"]


@pytest.mark.parametrize("note_id", ["note-1", "2147483648", "1.5", "1_000"])
def test_omop_needs_integer_ids(chosen, export, note_id):
    export(chosen({}, {"note_id": note_id}), "omop", status=2)
    assert f"{note_id!r} is not a 32-bit integer" in export.said


def test_the_page_counts_notes_and_patients(scored, export):
    page = export(scored, "html")
    findings = read_rows(scored / "findings")
    for unit, key, total in (("notes", "note_id", 120), ("patients", "patient_id", 40)):
        table = page.partition(f'<table id="{unit}">')[2].partition("</table>")[0]
        for category in SDOH.categories:
            count = len({f[key] for f in findings if f["category"] == category})
            assert f"<td>{category}</td><td>{count} ({count / total:.1%})</td>" in table
    assert page.count("<svg") == 3
    assert sum(f["sentence"] in page for f in findings) >= 30
    assert not re.search(r'(src|href)="(?!#)|url\((?!#)|@import', page)


def test_note_text_stays_text(chosen, export):
    sentence = '=HYPERLINK("x") <script>alert(1)</script> {{ 7 * 7 }}'
    run = chosen({"sentence": sentence, "note_id": "@<b>1", "patient_id": "+1"})
    page = export(run, "html")
    assert "<script" not in page
    assert "<b>" not in page
    assert sentence in unescape(page)
    for kind, column in (("patients", "sentence"), ("review", "text")):
        [row] = export(run, kind)
        assert (row[column], row["note_id"], row["patient_id"]) == (f"'{sentence}", "'@<b>1", "'+1")
    [example], _ = read_examples([str(export.path)])
    assert (example.text, example.group) == (sentence, "patient_id=+1")


def test_review_has_the_least_certain_sentences_with_all_their_tags(chosen, export):
    both = {"sentence": "Wife and\n toddler.", "note_id": "7"}
    run = chosen(
        both | {"score": 0.99},
        both | {"score": 0.51, "category": "relationship", "attribute": "married"},
        *({"sentence": f"Child {n}.", "score": 0.6 + n / 100} for n in [*range(20), 0, 0]),
        negatives=[{"sentence": "Near.", "score": 0.45}, {"sentence": "Far.", "score": 0.01}],
        together=True,
    )
    rows = export(run, "review", "--rows", 5)
    assert [(row["text"], row["tags"]) for row in rows[:4]] == [
        ("Wife and toddler.", "parent,relationship_married"),
        ("Near.", ""),
        ("Child 0.", "parent"),
        ("Child 1.", "parent"),
    ]
    assert [row["why"] for row in rows] == ["uncertain"] * 4 + ["random"]
    assert len(export(run, "review")) == 23


def test_review_chooses_across_parts(chosen, export):
    rows = export(
        chosen(*({"sentence": f"{n % 6}.", "score": 0.9 - n % 6 / 20} for n in range(12))), "review", "--rows", 2
    )
    assert [(row["text"], row["note_id"]) for row in rows] == [("5.", "11"), ("4.", "10")]


def test_review_goes_straight_back_in(scored, export, sdoh, tiny, tmp_path):
    tags = defaultdict(set)
    for finding in read_rows(scored / "findings"):
        tags[finding["sentence"]].add(tag(finding))
    rows = export(scored, "review", "--rows", 100)
    examples, _ = read_examples([str(export.path)])
    assert len({example.text for example in examples}) == len(rows) == 100
    assert all(set(example.tags) == tags[example.text] for example in examples)
    assert sdoh("evaluate", export.path, "--model", tiny, "-o", tmp_path / "evaluation")[0] == 0


@pytest.mark.parametrize("when", ["scoring", "exporting"])
def test_no_text_keeps_all_note_text_out(when, scored, notes, tiny, export, tmp_path):
    run, options = scored, ["--no-text"]
    if when == "scoring":
        run, options = score(tmp_path / "out", notes, "--model", tiny, "--no-text"), []
    for kind in ("patients", "omop", "html"):
        assert export(run, kind, *options)
        written = export.path.read_text("utf-8")
        assert not [fact for facts in FACTS.values() for fact in facts if fact in written]
    export(run, "review", *options, status=2)
    assert "needs the sentences" in export.said


def test_a_run_without_findings(chosen, export):
    run = chosen()
    for kind in ("patients", "omop", "review"):
        assert export(run, kind) == []
        assert "note_id" in export.path.read_text("utf-8")
    assert "0 (0.0%)" in export(run, "html")


def test_urls_and_parquet(scored, export, sdoh):
    store = UPath("memory://exports")
    store.fs.put(f"{scored}/", f"{store.path}/out", recursive=True)
    for kind in ("patients", "omop"):
        assert sdoh("export", store / "out", "--to", kind, "-o", store / f"{kind}.parquet")[0] == 0
        table = pq.read_table(pa.BufferReader((store / f"{kind}.parquet").read_bytes()))
        assert list(map(str, table["note_id"].to_pylist())) == [row["note_id"] for row in export(scored, kind)]
    assert sdoh("export", store / "out", "--to", "omop", "-o", store / "omop.parquet")[0] == 2
    assert table.schema.field("note_id").type == pa.int32()


def test_nothing_is_overwritten_or_mislabelled(scored, sdoh, tmp_path):
    (tmp_path / "mine.csv").write_text("corrections")
    for path, message in (
        (tmp_path / "mine.csv", "already exists"),
        (tmp_path / "a.xlsx", "ends in .csv or .parquet"),
        (scored / "findings" / "a.parquet", "run's tables"),
    ):
        status, _, error = sdoh("export", scored, "--to", "patients", "-o", path)
        assert status == 2
        assert message in error
    assert (tmp_path / "mine.csv").read_text() == "corrections"


def test_an_incomplete_run_is_refused(chosen, export):
    run = chosen({}, {})
    (run / "findings/part-1.parquet").write_text("cut")
    export(run, "omop", status=2)
    assert "damaged" in export.said
    (run / "findings/part-1.parquet").unlink()
    export(run, "omop", status=2)
    assert "run.json counts 2" in export.said
    (run / "run.json").unlink()
    export(run, "omop", status=2)
    assert "no finished run" in export.said
