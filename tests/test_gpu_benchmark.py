"""The GPU benchmark at its tiny size, and what the product does only on a GPU, on the CPU."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaConfig

from sdoh_ray import UserError
from sdoh_ray.models.devices import packed_batches
from sdoh_ray.models.llm_transformers import TransformersEngine

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
WITHOUT_THE_REST = """
import runpy, sys
sys.modules |= dict.fromkeys(["deepspeed", "fastapi", "iterstrat", "onnxruntime", "ray", "s3fs", "spacy", "vllm"])
sys.argv = ["gpu.py", "--tiny"]
runpy.run_path("gpu.py", run_name="__main__")
"""


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=100, num_hidden_layers=2, initializer_range=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    return tmp_path


def test_the_tiny_benchmark_needs_no_ray_and_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-c", WITHOUT_THE_REST]
    done = subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    lines = [line.replace(",", "").strip("|").split("|") for line in done.stdout.splitlines() if line.startswith("|")]
    rows = {name.strip(): cells for name, *cells in lines}

    assert "The weights are RANDOM" in done.stdout
    assert 17 < float(re.search(r"([\d.]+) tokens a sentence", done.stdout)[1]) < 23
    assert "7.0% of sentences reached the labeller" in done.stdout
    for name in ("gate all weights", "LoRA generative", "LoRA head"):
        assert all(float(cell) > 0 for cell in rows[name][:3])
    for name in ("the gate alone", "the labeller alone", "the two together"):
        assert all(float(cell) > 0 for cell in rows[name][:3])
    for name in ("gate", "labeller"):
        decisions, positive, differ, mean_gap, _ = map(float, rows[name])
        assert 0.03 * decisions < positive < 0.7 * decisions
        assert differ < 0.02 * decisions
        assert mean_gap < 0.01


def test_the_full_shapes_have_the_published_sizes(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from stand_ins import LLAMA_8B, ROBERTA_BASE

    with torch.device("meta"):
        roberta = AutoModel.from_config(AutoConfig.for_model("roberta", **ROBERTA_BASE))
        llama = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **LLAMA_8B))
    assert (roberta.num_parameters(), llama.num_parameters()) == (124_645_632, 8_030_261_248)


@pytest.mark.parametrize("prompt_tokens", [1, 40])
def test_packed_rows_see_their_prompt_and_never_each_other(base, prompt_tokens):
    random = np.random.default_rng(0)
    prompt = random.integers(100, size=prompt_tokens).tolist()
    rows = [prompt + random.integers(100, size=length).tolist() for length in [1, 300, *random.integers(1, 90, 250)]]
    engine = TransformersEngine(base, None, prompt, precise=True)
    engine.packed = True
    with torch.inference_mode():
        alone = [engine.model.model(torch.tensor([row], device=engine.model.device))[0][0, -1].cpu() for row in rows]
    np.testing.assert_allclose(engine.last_states(rows), np.stack(alone), atol=1e-4)


@pytest.mark.parametrize("shared", [0, 400])
def test_packing_wastes_little_and_counts_each_lines_copy_of_the_prompt(shared):
    lengths = (2 + np.random.default_rng(0).gamma(2, 10, 3000)).astype(int).tolist()
    batches = list(packed_batches(lengths, 8192, shared))
    assert sorted(i for lines in batches for line in lines for i in line) == list(range(3000))
    sizes = [(len(lines), max(sum(lengths[i] for i in line) for line in lines)) for lines in batches]
    assert all(lines * (shared + width) <= 8192 for lines, width in sizes)
    assert sum(lines * width for lines, width in sizes) < 1.02 * sum(lengths)


def test_a_base_that_lacks_a_weight_is_refused(base):
    weights = load_file(base / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks the weight model\.layers\.1\.mlp\.up_proj\.weight"):
        TransformersEngine(base, None, [1], precise=True)
