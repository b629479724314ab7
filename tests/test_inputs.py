"""Notes and labelled sentences, in the forms that people and systems write them."""

import base64
import csv
import gzip
import io
import json
import random
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from upath import UPath

from sdoh_ray.data.files import find_sources
from sdoh_ray.data.labelled import guarded, read_examples
from sdoh_ray.data.notes import MAX_NOTE_CHARACTERS, Reading, check_columns, read_notes
from sdoh_ray.errors import UserError

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the outside data sets are not in ../shared/data")

HEADER = ("note_id", "patient_id", "date", "text")
ROWS = [
    ("001", "07", "2024-01-05", 'No car; says "too far",\r\nand lives\talone. '),
    ("1e3", "07", "01/02/2024", " Café owner | married."),
    ("001", None, None, "NA"),
]


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(inputs, *columns, **options):
    sources, reading = find_sources(map(str, inputs if isinstance(inputs, list) else [inputs])), Reading(**options)
    for source in sources:
        check_columns(source, reading)
    rows = [row for table in read_notes(sources, reading) for row in table.to_pylist()]
    return [tuple(row[name] for name in columns or HEADER) for row in rows]


def outcomes(path, **options):
    """Each row's id with its text, or with None if it was rejected."""
    return [(n, None if reason else text) for n, text, reason in read(path, "note_id", "text", "reason", **options)]


def as_csv(rows=ROWS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def as_json_lines(objects):
    return "".join(json.dumps(item) + "\n" for item in objects)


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


def test_a_partitioned_folder_with_its_bookkeeping(file, tmp_path, caplog):
    part = {"note_id": [1], "text": ["a"]}
    file("note_date=2024-01-05/person_id=007/part-0.parquet", part)
    file("note_date=2024-01-06 10%3A00/person_id=__HIVE_DEFAULT_PARTITION__/part-0.parquet", part)
    file("_temporary/0/part-0.parquet", part)
    for name in ("README.txt", "LICENSE.txt", "_SUCCESS", ".part-0.parquet.crc", ".hidden/a.txt"):
        file(name, "Not a note.")
    assert read(tmp_path) == [("1", "007", "2024-01-05", "a"), ("1", None, "2024-01-06 10:00", "a")]
    assert not caplog.text


def test_a_folder_of_text_files(file, tmp_path, caplog):
    file("007.txt", "\ufeffa\r\nb"), file("_x.TXT", ""), file("ward [2]/1.txt.gz", gzip.compress(b"c"))
    file("damaged.txt.gz", "d"), file("wide.txt", "Married.".encode("utf-16-le")), file("scan.pdf", "e")
    file("table.txt", "NOTE_ID|NOTE_TEXT\n1|Married.\n")
    assert outcomes(tmp_path) == [
        ("007", "a\r\nb"),
        ("_x", ""),
        ("damaged", None),
        ("table", None),
        ("ward [2]/1", "c"),
        ("wide", None),
    ]
    assert "scan.pdf" in caplog.text


@pytest.mark.parametrize("is_local", [True, False])
def test_patterns_match_files_and_folders_once(tmp_path, is_local):
    root = UPath(tmp_path if is_local else "memory://patterns")
    for number, name in enumerate(("2023/a.csv", "2024-01/a.csv", "2024-02/deep/a.csv")):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"note_id,text\n{number},a\n")
    assert read(f"{root}/2024-*", "note_id") == [("1",), ("2",)]
    assert read([f"{root}/**/*.csv", root, root / "2023/a.csv"], "note_id") == [("0",), ("1",), ("2",)]
    with pytest.raises(UserError, match="holds no file"):
        read(f"{root}/*.parquet")
    with pytest.raises(UserError, match="no file or folder"):
        read(root / "2025")


def test_links_are_followed_and_count_once(file, tmp_path):
    folder = file("in/a.csv", "note_id,text\n1,a\n").parent
    (folder / "latest.csv").symlink_to("a.csv")
    (folder / "loop").symlink_to(folder)
    (folder / "more").symlink_to(file("elsewhere/2.txt", "b").parent)
    (folder / "z.csv").symlink_to(file("blobs/9f3a", "note_id,text\n3,c\n"))
    assert outcomes(folder) == [("1", "a"), ("more/2", "b"), ("3", "c")]
    assert outcomes(folder / "z.csv") == [("3", "c")]


def document(*attachments, **fields):
    content = [{"attachment": attachment} for attachment in attachments]
    return {"resourceType": "DocumentReference", "id": "d1", "status": "current", "content": content} | fields


def inline(text, kind="text/plain", charset="utf-8"):
    return {"contentType": f"{kind}; charset={charset}", "data": base64.b64encode(text.encode(charset)).decode()}


def test_fhir_notes(file):
    html = inline("<style>p {}</style><p>No car &amp; no job.</p><script>x()</script>", "text/html")
    documents = [
        document(
            html,
            inline("Café.\r\n", charset="latin-1"),
            subject={"reference": "Patient/007"},
            date="2024-02-01",
            context={"period": {"start": "2024-01-05"}},
        ),
        document(html, status="superseded", date="2024-02-01", subject=None),
    ]
    plain, converted = read(file("a.ndjson", as_json_lines(documents)), *HEADER, "status", "converted")
    assert plain == ("d1", "007", "2024-01-05", "Café.\r\n", "current", False)
    assert converted[3].strip() == "No car & no job."
    assert converted[:3] + converted[4:] == ("d1", None, "2024-02-01", "superseded", True)


@pytest.mark.parametrize(
    ("resource", "reason"),
    [
        (document({"url": "Binary/1"}), "only a URL"),
        (document(inline("a", "application/pdf")), "another type"),
        (document(inline("a"), status="entered-in-error"), "entered in error"),
        (document(inline("a"), docStatus="entered-in-error"), "entered in error"),
        (document({"data": "not base64!"}), "malformed"),
        (document(content=7), "malformed"),
        (document(), "no attachment"),
        ({"resourceType": "Patient", "id": "d1", "text": {"div": "a"}}, "another type"),
    ],
)
def test_fhir_rejections_give_their_reason(file, resource, reason):
    [(note_id, given)] = read(file("a.ndjson", as_json_lines([resource])), "note_id", "reason")
    assert note_id == "d1"
    assert reason in given


@needs_shared
def test_a_real_bulk_export():
    path = SHARED / "DocumentReference.ndjson"
    resources = list(map(json.loads, path.read_text().splitlines()))
    assert read(path, "note_id", "status", "text", "reason") == [
        (r["id"], r["status"], base64.b64decode(r["content"][0]["attachment"]["data"]).decode(), None)
        for r in resources
    ]


def examples(path, *names):
    return [tuple(getattr(e, name) for name in names or ("text", "tags")) for e in read_examples([str(path)])[0]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,tags\nWife and\xa0toddler.,"relationship_married,parent"\nHard to say.,?\nNo rash.\n'),
        ("a.csv", "\ufeffTitle\nText;Tags\nWife and toddler.;Parent, Relationship Married\n;\nNo rash.;\n"),
        ("a.csv", "text,tags\nWife and toddler.,parent; relationship_married\nNo rash.,\n"),
        ("a.csv", "text,PARENT,RELATIONSHIP_married\nWife and toddler.,1,TRUE\nNo rash.,0,\n"),
        ("a.csv", 'original_sentence,label\nWife and toddler.,"PARENT,RELATIONSHIP_married"\nNo rash.,<NO_SDOH>\n'),
        ("a.parquet", {"text": ["Wife and toddler.", "No rash."], "tags": [["relationship_married", "parent"], None]}),
        (
            "a.jsonl",
            '{"text":"Wife and toddler.","tags":["parent","relationship_married"]}\n{"text":"No rash.","tags":""}',
        ),
    ],
    ids=range(7),
)
def test_every_labelled_form_gives_the_same_examples(file, name, content):
    assert examples(file(name, content)) == [
        ("Wife and toddler.", ("parent", "relationship_married")),
        ("No rash.", ()),
    ]


def test_physionet_rows_keep_their_numbers_past_rows_with_no_text(file):
    header = "provider_type,patient_id,note_id,sentence_index,text,HOUSING_poor,PARENT\n"
    path = file("a.csv", header + 'RN,0,1,0,"Owes\nrent.",1,0\nRN,0,1,1,,0,0\nMD,2,3,0,No rash.,0,0\n')
    assert examples(path, "number", "tags", "group") == [
        (0, ("housing_poor",), "patient_id=0"),
        (2, (), "patient_id=2"),
    ]


def test_adverse_marks_count_only_where_they_pair_with_labels(file):
    rows = [("a", "HOUSING,PARENT", "adverse"), ("b", "SUPPORT", "nonadverse"), ("c", "SUPPORT", "nonadverse,adverse")]
    assert examples(file("a.csv", as_csv(rows, ("text", "label", "adverse"))), "adverse") == [
        ((("housing", True), ("parent", True)),),
        ((("support", False),),),
        ((),),
    ]


def test_the_guard_against_formulas_comes_off_again(file):
    texts = ["=1+1", "- lives alone", "+ve support", "@home", "'=quoted", "'Tis fine"]
    path = file("a.csv", as_csv([(guarded(text), "") for text in texts], ("text", "tags")))
    assert examples(path, "text") == [(text,) for text in texts]
    assert all(guarded(text).startswith("'") for text in texts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,tags\na,parent\nb,housing_por\n", "row 3: unknown tag 'housing_por'"),
        ("text,tags\na,parent\nSeen, Smith is at home\n", "row 3: unknown tag\\."),
        ("text,tags\nSmith,parent,support_plus\n", "row 2: 3 cells"),
        ('text,tags\n"Smith,parent\nb,\n', "row 2: broken quoting"),
        ("text\nSmith\n", "no labels"),
        ("text,parent\nSmith,maybe\n", "0 or 1"),
        ("text,tags\n", "no labelled sentences"),
        (b"text,tags\nSmith caf\xe9,\n", "--encoding"),
    ],
)
def test_a_mistake_in_labelled_data_names_its_row(file, content, message):
    with pytest.raises(UserError, match=message) as error:
        examples(file("a.csv", content))
    assert "smith" not in str(error.value).lower()


@needs_shared
def test_guevaras_files():
    assert len(examples(SHARED / "guevara/Iteration_1.csv")) == 900
    shadr = examples(SHARED / "guevara/Partial_Iteration_2_demographic_annotated.csv", "text", "variant")
    assert len(shadr) == 446
    assert all(variant for _, variant in shadr)
    tags = dict(examples(SHARED / "guevara/Partial_Iteration_2_annotated.csv", "number", "tags"))
    splits = [(SHARED / f"paper_splits/synthetic/{p}.txt").read_text().split() for p in ("train", "validation", "test")]
    assert [sum(len(tags[int(number)]) for number in split) for split in splits] == [352, 119, 117]  # Table 7
