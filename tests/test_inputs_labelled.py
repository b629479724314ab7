"""Labelled sentences, in our form and in those of published data sets."""

from functools import partial

import pytest
from inputs_support import as_csv, write
from support import outside_data

from sdoh_ray.data.labelled import guarded, read_examples
from sdoh_ray.errors import UserError


@pytest.fixture
def file(tmp_path):
    return partial(write, tmp_path)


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


def test_guevaras_files():
    assert len(examples(outside_data("guevara/Iteration_1.csv"))) == 900
    shadr = examples(outside_data("guevara/Partial_Iteration_2_demographic_annotated.csv"), "text", "variant")
    assert len(shadr) == 446
    assert all(variant for _, variant in shadr)
    tags = dict(examples(outside_data("guevara/Partial_Iteration_2_annotated.csv"), "number", "tags"))
    folder = outside_data("paper_splits/synthetic")
    splits = [(folder / f"{part}.txt").read_text().split() for part in ("train", "validation", "test")]
    assert [sum(len(tags[int(number)]) for number in split) for split in splits] == [352, 119, 117]  # Table 7
