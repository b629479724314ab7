"""Tiny models, trained once for all tests by the product's own loop."""

import pytest
from support import few_tag_rows, labelled_rows, note_rows, train_here, write_csv

from sdoh_ray.cli.main import main


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def labelled(work):
    """A CSV of 400 simple sentences, which even `tiny` learns."""
    return write_csv(work / "labelled.csv", labelled_rows(400))


@pytest.fixture(scope="session")
def notes(work):
    """A CSV of 120 notes made of such sentences."""
    return write_csv(work / "notes.csv", note_rows(120))


@pytest.fixture(scope="session")
def tiny(work, labelled):
    return train_here(work / "tiny", labelled, "tiny", "epochs=8")


@pytest.fixture(scope="session")
def tiny_gate(work, labelled):
    return train_here(work / "gate", labelled, "tiny", "epochs=8", "binary=true")


@pytest.fixture(scope="session")
def tiny_llama(work, labelled):
    return train_here(work / "llama", labelled, "tiny-llama")


@pytest.fixture(scope="session")
def tiny_generative(work):
    settings = ["method=generative", "layers=4", "epochs=6", "batch_size=8", "learning_rate=4e-3"]
    return train_here(work / "generative", write_csv(work / "few.csv", few_tag_rows(900)), "tiny-llama", *settings)


@pytest.fixture(scope="session")
def tiny_cascade(work, tiny, tiny_gate, notes):
    """A screen, a gate and an encoder labeller."""
    return _cascade(work / "cascade", "--labeller", tiny, "--gate", tiny_gate, "--notes", notes)


@pytest.fixture(scope="session")
def two_step(work, tiny_llama, tiny_gate, notes):
    """The paper's two steps: a gate and an LLM labeller."""
    return _cascade(work / "two-step", "--labeller", tiny_llama, "--gate", tiny_gate, "--no-screen", "--notes", notes)


def _cascade(folder, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(["cascade", *map(str, arguments), "--max-sentences", "1000", "-o", str(folder)])
    return folder


@pytest.fixture
def sdoh(capsys):
    """Runs a command in this process, and returns its status, output and errors. For Ray, use `support.run`."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return call
