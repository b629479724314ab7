"""Small real pipelines and a MedCAT pack, and the errors for missing ones."""

import pickle
import random
import shutil
import string
import subprocess
from pathlib import Path

import pytest
from support import run, write_csv

from sdoh_ray.errors import UserError
from sdoh_ray.features.concepts import Linker
from sdoh_ray.features.extractor import Resource
from sdoh_ray.features.featurize import check

pytestmark = pytest.mark.engines

SCISPACY = Path(__file__).parent.parent / ".venv-scispacy" / "bin" / "python"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# Each invented word occurs once, so that `tiny` reads it as unknown and only a feature can tell its tag.
_chance = random.Random(0)
WORDS = {
    tag: [prefix + "".join(_chance.choices(string.ascii_lowercase, k=8)) for _ in range(80)]
    for tag, prefix in {"housing": "zq", "parent": "xq", "employment": "kq", "": "vq"}.items()
}

BUILD_SCISPACY = """
import sys, numpy, spacy
import scispacy.abbreviation
from scispacy.custom_tokenizer import combined_rule_tokenizer
assert numpy.__version__.startswith("1.")
nlp = spacy.blank("en")
nlp.tokenizer = combined_rule_tokenizer(nlp)
nlp.add_pipe("entity_ruler").add_patterns([
    {"label": "AMINO_ACID", "pattern": "lysine"},
    {"label": "ORGAN", "pattern": [{"LOWER": {"REGEX": "^xq"}}]},
])
nlp.to_disk(sys.argv[1])
"""


def ruler(folder, patterns, component="span_ruler"):
    import spacy

    nlp = spacy.blank("en")
    nlp.add_pipe(component).add_patterns([{"label": k, "pattern": v} for k, v in patterns.items()])
    folder.parent.mkdir(exist_ok=True)
    nlp.to_disk(folder)
    return str(folder)


def medcat_pack(folder):
    from medcat.cat import CAT
    from medcat.config import Config
    from medcat.config.config_meta_cat import ConfigMetaCAT
    from medcat.model_creation.cdb_maker import CDBMaker
    from medcat.vocab import Vocab

    concepts = [
        ("C1", "Ran away", "P", "Left home without leave."),
        ("C2", "Homeless", "P", ""),
        ("C3", "Employment", "P", "Paid work."),
        ("C3", "|".join(WORDS["employment"]), "A", ""),
    ]
    columns = ("cui", "name", "name_status", "description")
    table = write_csv(folder / "concepts.csv", [dict(zip(columns, row, strict=True)) for row in concepts])
    config = Config()
    config.general.spell_check = False
    config.general.nlp.provider, config.general.nlp.modelname = "spacy", "en_core_web_sm"
    cdb = CDBMaker(config).prepare_csvs([str(table)], full_build=True)
    cat = CAT(cdb, Vocab(), config)
    config.components.addons.append(ConfigMetaCAT())  # it has no weights, so loading it would fail
    return cat.save_model_pack(str(folder), only_archive=True)


def build_resources(folder):
    (folder / "medent").mkdir(parents=True)
    subprocess.run([SCISPACY, "-I", "-c", BUILD_SCISPACY, folder / "medent" / "model-best"], check=True)
    patterns = {"Housing": [{"LOWER": {"REGEX": "^(zq|homeless)"}}], "Food": "hungry"}
    return {
        "medent": str(folder / "medent" / "model-best"),
        "medent_python": str(SCISPACY),
        "toksdoh": ruler(folder / "toksdoh" / "model-best", patterns),
        "cui": medcat_pack(folder),
        "cui_model": MINILM,
    }


@pytest.fixture(scope="module")
def resources(tmp_path_factory):
    return build_resources(tmp_path_factory.mktemp("resources"))


def test_importing_medcat_asks_for_no_update():
    from medcat.utils.check_for_updates import _get_config

    assert not _get_config("medcat")["enabled"]


def test_a_failing_pack_does_not_quote_the_text(resources, monkeypatch):
    def brittle(text):
        raise ValueError(text)

    linker = Linker(Resource("cui", resources["cui"]))
    assert linker([""])["spans"].to_pylist() == [[]]
    monkeypatch.setattr(linker.cat, "get_entities", brittle)
    with pytest.raises(UserError, match=r"failed on a sentence \(ValueError\)\. Check"):
        linker(["secret"])


def test_a_pack_of_medcat_1_loads_quietly_and_without_its_add_ons(tmp_path, capsys):
    from medcat.utils.legacy.convert_cdb import EXPECTED_USEFUL_KEYS

    cdb = {key: {} for key in EXPECTED_USEFUL_KEYS} | {
        "name2cuis2status": {"homeless": {"C2": "P"}},
        "cui2names": {"C2": {"homeless"}},
        "cui2snames": {"C2": {"homeless"}},
        "cui2preferred_name": {"C2": "Homeless"},
        "addl_info": {"cui2description": {"C2": "Without a home."}},
    }
    (tmp_path / "cdb.dat").write_bytes(pickle.dumps({"cdb": cdb}))
    (tmp_path / "meta_Status").mkdir()  # it has no weights, so loading it would fail
    marks = Linker(Resource("cui", str(tmp_path)))(["She is homeless"])["spans"].to_pylist()
    assert marks == [[{"start": 7, "end": 15, "label": "Homeless:Without a home."}]]
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lemma", {}, "no feature 'lemma'. Choose from pos, "),
        ("pos", {"spaCy": "x"}, "no resource 'spaCy'"),
        ("pos", {"spacy": "en_absent"}, "en_absent.*spacy download"),
        ("dep", {"spacy": "blank:en"}, "no component that marks dep"),
        ("toksdoh", {"toksdoh": ""}, "toksdoh is not set.*BCHSI"),
        ("toksdoh", {"toksdoh": "blank:en"}, "no component that marks toksdoh"),
        ("medent", {"medent": "en_absent"}, "Can't find model 'en_absent'.*Install scispacy"),
        ("medent", {"medent_python": "/gone/python"}, "/gone/python.*medent_python"),
        ("medent", {"medent_python": shutil.which("true")}, "stopped without an answer"),
        ("cui", {"cui": ""}, "cui is not set.*UMLS"),
        ("cui", {"cui": "/gone/pack.zip"}, "not on this machine"),
        ("cui", {"cui": str(Path(__file__).parent)}, "not a MedCAT model pack"),
        ("cui", {"cui_model": "./gone"}, "cui_model is missing"),
    ],
)
def test_a_missing_resource_says_how_to_get_it(name, changes, message, resources):
    with pytest.raises(UserError, match=message):
        check([name], resources | changes)


def test_a_pack_that_fails_in_an_actor_is_one_line(labelled, tmp_path):
    (tmp_path / "pack" / "cdb").mkdir(parents=True)
    (tmp_path / "pack" / "cdb" / "raw_dict.dat").write_text("cut short")
    options = ["--resource", f"cui={tmp_path / 'pack'}", "--resource", f"cui_model={MINILM}"]
    done = run("featurize", labelled, "-o", tmp_path / "out", "--features", "cui", *options, status=2)
    assert done.stderr.count("\n") == 1 and "does not load" in done.stderr
