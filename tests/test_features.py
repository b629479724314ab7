"""The six features, on the real libraries. scripts/install-features.sh installs what these tests need."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import job_for, read_rows, run, write_csv
from test_features_resources import MINILM, SCISPACY, WORDS, build_resources, ruler

import sdoh_ray
from sdoh_ray.errors import UserError
from sdoh_ray.features import catalogue
from sdoh_ray.features.annotator import Annotator
from sdoh_ray.features.featurize import featurize
from sdoh_ray.models.encoder import EncoderConfig, Inputs
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.storage import locate

pytestmark = pytest.mark.engines

ALL = list(catalogue.FEATURES)
SENTENCE = "Pt 🙂 ran away from Chicago, takes lysine and is homeless."
RAN_AWAY = "Ran away:Left home without leave."


def rows(part):
    frames = ["Pt has {}.", "She reports {} today.", "Noted {} again."]
    return [
        {"text": frames[number % 3].format(word), "tags": tag}
        for tag, words in WORDS.items()
        for number, word in enumerate(words[part])
    ]


TRAIN, UNSEEN = rows(slice(70)), rows(slice(70, None))
TEXTS = [SENTENCE, *(row["text"] for row in TRAIN)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SDOH_CACHE", str(folder / "machine"))
        yield folder


@pytest.fixture(scope="module")
def resources(home):
    return build_resources(home / "resources")


def command(home, resources, name, labelled, names):
    options = [f"--resource={key}={value}" for key, value in resources.items()]
    data = write_csv(home / name, labelled)
    return run("featurize", data, "-o", home / "cache", "--features", ",".join(names), *options)


@pytest.fixture(scope="module")
def first_run(home, resources):
    done = command(home, resources, "all.csv", [{"text": SENTENCE, "tags": ""}] * 2 + TRAIN, ALL)
    return done, json.loads((home / "cache" / "coverage.json").read_bytes())


@pytest.fixture(scope="module")
def features(home, resources, first_run):
    return featurize(TEXTS, ALL, resources, locate(home / "cache"))


def train(folder, features, names, *overrides):
    from sdoh_ray.training.loop import fit

    job = job_for(write_csv(folder.with_suffix(".csv"), TRAIN), "tiny", *overrides)
    configs, spans = features.select(names)
    fit(replace(job, features=configs, spans=spans), folder)
    return folder


@pytest.fixture(scope="module")
def model(home, features):
    return train(home / "model", features, ALL, "epochs=10")


@pytest.fixture(scope="module")
def cascade(model):
    return sdoh_ray.load(model)


def accuracy(cascade):
    found = cascade.classify([row["text"] for row in UNSEEN])
    return np.mean([",".join(f.category for f in fs) == row["tags"] for fs, row in zip(found, UNSEEN, strict=True)])


def marked(features, name):
    return {SENTENCE[mark["start"] : mark["end"]]: mark["label"] for mark in features.marks[name][0]}


def test_each_feature_marks_its_words(features):
    assert marked(features, "pos")["ran"] == "VERB"
    assert [marked(features, "dep")[word] for word in ("ran", "away", "from", "Chicago")] == list("0123")
    assert marked(features, "ent")["Chicago"] == "GPE"
    assert marked(features, "medent") == {"lysine": "AMINO_ACID"}
    assert marked(features, "cui") == {"ran away": RAN_AWAY, "homeless": "Homeless:"}
    assert marked(features, "toksdoh") == {"homeless": "Housing"}


def test_a_concept_is_the_mean_of_its_last_layer(features):
    from transformers import pipeline

    embed = pipeline("feature-extraction", str(Pretrained.pin(MINILM).fetch()))
    assert len(features.vectors) == 3
    for concept, vector in features.vectors.items():
        np.testing.assert_allclose(vector, np.mean(embed(concept)[0], axis=0), atol=1e-4)


def test_the_command_reports_coverage(home, first_run):
    done, report = first_run
    assert report["concepts"] == {"distinct": 3, "defined": 2, "sentences_by_count": [210, 70, 2]}
    assert report["features"]["toksdoh"] == {"columns": 3, "marked": 72, "computed": 281}
    assert "210 (74%)" in done.stdout
    assert (home / "cache" / "concepts.png").read_bytes().startswith(b"\x89PNG")


def test_the_cache_spares_known_texts_and_keeps_none(home, features):
    assert set(features.computed.values()) == {0}
    cells = str([pq.read_table(path).to_pydict() for path in (home / "cache").rglob("*.parquet")])
    assert "VERB" in cells
    assert "Chicago" not in cells and WORDS["employment"][0] not in cells


def test_a_new_text_or_a_changed_pipeline_is_computed(home, resources, first_run, tmp_path):
    changed = resources | {"toksdoh": ruler(tmp_path / "model-best", {"Housing": "shelter"})}
    command(home, changed, "more.csv", TRAIN[:5] + UNSEEN[:2], ["medent", "toksdoh"])
    report = json.loads((home / "cache" / "coverage.json").read_bytes())["features"]
    assert (report["medent"]["computed"], report["toksdoh"]["computed"]) == (2, 7)
    assert report["toksdoh"]["marked"] == 0


def test_a_damaged_cache_file_is_named(home, resources, first_run, tmp_path):
    shutil.copytree(home / "cache", tmp_path / "cache")
    broken = next((tmp_path / "cache").glob("medent-*/*.parquet"))
    broken.write_bytes(broken.read_bytes()[:100])
    with pytest.raises(UserError, match=broken.name):
        featurize(TEXTS, ["medent"], resources, locate(tmp_path / "cache"))


def test_scoring_computes_what_training_saw(features, cascade):
    stored = features.select(ALL)[1]
    for text, spans in zip(TEXTS[::20], cascade.labeller.annotate(TEXTS[::20]), strict=True):
        assert [span[:3] for span in spans] == [span[:3] for span in stored[text]]
        for span, other in zip(spans, stored[text], strict=True):
            np.testing.assert_allclose(span.values, other.values, atol=1e-4)


@pytest.mark.parametrize("base", [MINILM, "FacebookAI/roberta-base"])
def test_features_land_on_their_word_pieces_in_every_window(base, features, model, tmp_path):
    from tokenizers import Tokenizer

    from sdoh_ray.models.windows import windowed

    tokenizer = Tokenizer.from_file(str(Pretrained.pin(base).fetch(weights=False) / "tokenizer.json"))
    configs, _ = features.select(["toksdoh", "medent"])
    config = EncoderConfig.read(model).model_copy(update={"features": configs})
    text = "🙂 Café " + "and so on, " * 9 + "homeless, takes lysine."
    inputs = Inputs([text], windowed(tokenizer, 32), config, Annotator(configs, tmp_path))
    batch = inputs.batch(np.arange(len(inputs.lengths)))

    assert len(batch.ids) == 2
    values = [value for feature in configs for value in feature.values]
    pieces = [tokenizer.decode(batch.ids[column > 0].tolist()).strip() for column in batch.features.transpose(2, 0, 1)]
    assert {value: word for value, word in zip(values, pieces, strict=True) if word} == {
        "Housing": "homeless",
        "AMINO_ACID": "lysine",
    }
    assert batch.features[..., values.index("AMINO_ACID")].sum() > 1


def test_a_model_learns_what_only_its_features_show(features, cascade, tmp_path):
    assert accuracy(cascade) >= 0.95
    assert accuracy(sdoh_ray.load(train(tmp_path / "plain", features, [], "epochs=10"))) <= 0.4


@pytest.mark.parametrize("head", ["{kernel: 1, padding: 0}", "{kernel: 6, stride: 2, padding: 1, pooling: 2}"])
def test_int8_scores_as_fp32_does(head, features, tmp_path):
    folder = train(tmp_path / "model", features, ["dep", "cui", "toksdoh"], "epochs=3", f"head={head}")
    sentences = pa.array([row["text"] for row in UNSEEN] + ["?", " ".join([SENTENCE] * 12)])
    fast, plain = (sdoh_ray.load(folder, precise).labeller for precise in (False, True))
    scores, exact = fast.scores(sentences), plain.scores(sentences)
    assert type(fast.runtime).__name__ == "OnnxRuntime"
    assert exact[:, 0].std() > 0.1
    np.testing.assert_allclose(scores, exact, atol=0.02)
    np.testing.assert_array_equal(scores[:, :6] >= fast.thresholds, exact[:, :6] >= plain.thresholds)


def test_batch_scoring_on_ray_uses_features_and_caches_none(home, model, cascade, tmp_path):
    notes = write_csv(tmp_path / "notes.csv", [{"note_id": f"{n:02}", "text": r["text"]} for n, r in enumerate(UNSEEN)])
    run("score", notes, "-o", tmp_path / "out", "--model", model, "--address", "local")
    expected = [(f"{n:02}", f.category) for n, r in enumerate(UNSEEN) for f in cascade.score(r["text"])]
    assert sorted(read_rows(tmp_path / "out" / "findings", "note_id", "category")) == expected != []
    assert not list((home / "machine").rglob("*.parquet"))


def test_a_bundle_needs_no_original(home, model, cascade, tmp_path, monkeypatch):
    bundle = shutil.copytree(model, tmp_path / "bundle")
    cascade.labeller.annotate.bundle(bundle)
    monkeypatch.setenv("SDOH_CACHE", str(tmp_path / "another-machine"))
    away = (home / "resources").rename(home / "away")
    try:
        bundled = sdoh_ray.load(bundle)
        assert accuracy(bundled) == accuracy(cascade)
        assert bundled.fingerprint == cascade.fingerprint
        assert all(e.path.parent == bundle / "bundled" for e in bundled.labeller.annotate.extractors.values())
        with pytest.raises(UserError, match="The resource medent"):
            sdoh_ray.load(model).prepare()
    finally:
        away.rename(home / "resources")


def test_a_changed_resource_is_refused(features, tmp_path):
    ruler(tmp_path / "bundled" / "model-best", {"Housing": "shelter", "Food": "hungry"})
    with pytest.raises(UserError, match=r"toksdoh .* differs"):
        Annotator(features.select(["toksdoh"])[0], tmp_path)([SENTENCE])


def test_the_other_interpreter_may_move_or_die(features, tmp_path, monkeypatch):
    moved = features.configs["medent"].model_copy(update={"python": "/gone/python"})
    monkeypatch.setenv("SDOH_MEDENT_PYTHON", str(SCISPACY))
    annotate = Annotator([moved], tmp_path)
    assert len(annotate([SENTENCE])[0]) == 1
    process = annotate.extractors["medent"].pipeline.process
    process.kill()
    process.wait()
    assert len(annotate([SENTENCE])[0]) == 1


@pytest.mark.parametrize("name", ["medent", "toksdoh"])
def test_a_failing_pipeline_does_not_quote_the_text(name, features, tmp_path):
    annotate = Annotator(features.select([name])[0], tmp_path)
    with pytest.raises(UserError, match=r"failed on a sentence \(ValueError\)"):
        annotate(["secret " * 200_000])
    assert len(annotate([SENTENCE])[0]) == 1


def test_an_undeclared_label_takes_its_parent_or_the_last_column(features):
    config = features.configs["toksdoh"]
    marks = [[{"start": 0, "end": 1, "label": label} for label in ("Housing: Homeless", "Pain")]]
    (spans,) = catalogue.as_spans([config], {"toksdoh": marks}, {})
    assert [config.values[span.column] for span in spans] == ["Housing", catalogue.OTHER]


def test_a_model_from_before_safetensors_embeds(features, resources, tmp_path):
    import torch
    from safetensors.torch import load_file

    old = shutil.copytree(Pretrained.pin(MINILM).fetch(), tmp_path / "old")
    torch.save(load_file(old / "model.safetensors"), old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    embed = catalogue.open_extractors(["cui"], resources | {"cui_model": str(old)})["cui_model"]
    np.testing.assert_allclose(embed([RAN_AWAY])["vector"][0].as_py(), features.vectors[RAN_AWAY], atol=1e-4)
