"""Real DeepSpeed and real vLLM, on CPUs."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from support import SDOH, committed_checkpoint, few_tag_rows, wait_for

import sdoh_ray
from sdoh_ray.cascade import present
from sdoh_ray.data.labelled import read_examples, targets
from sdoh_ray.data.splits import Split

pytestmark = pytest.mark.engines

ROOT = Path(__file__).parent.parent
VLLM_ON_CPU = {
    "PYTHONPATH": str(ROOT),
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
UNDER_VLLM = """
import json, sys, pyarrow, sdoh_ray
stage = sdoh_ray.load(sys.argv[1]).labeller
scores = stage.scores(pyarrow.array(json.load(sys.stdin)))
print(json.dumps([type(stage.engine).__name__, scores.tolist()]))
"""


def test_zero3_survives_a_killed_worker_and_its_adapter_reloads_with_the_same_scores(labelled, tmp_path):
    model = tmp_path / "model"
    settings = ["deepspeed=true", "gradient_checkpointing=true", "keep_best=loss", "learning_rate=4e-3", "epochs=3"]
    command = [*SDOH, "train", labelled, "-o", model, "--preset", "tiny-llama", "--workers", "2"]
    process = psutil.Popen([*command, *(f"--set={s}" for s in settings)], stdout=subprocess.PIPE, text=True)

    checkpoint = wait_for(lambda: committed_checkpoint(tmp_path) or process.poll(), 600)
    sizes = [path.stat().st_size for path in checkpoint.glob("zero/*")]
    assert len(sizes) == 4  # each rank's slice of the adapter and of the optimizer
    assert sum(sizes) < 10e6  # the frozen weights are 70 MB
    next(child for child in process.children(recursive=True) if "RayTrainWorker" in "".join(child.cmdline())).kill()
    printed = process.communicate()[0]
    assert process.returncode == 0

    trained_loss = min(float(line.split()[1]) for line in printed.splitlines() if line[:1].isdigit())
    stage = sdoh_ray.load(model).labeller
    validation = Split.read(model / "splits", read_examples([str(labelled)])[0]).validation
    scores = stage.scores(pa.array([example.text for example in validation])).astype(float)
    wanted = targets(validation, stage.labels)
    reloaded_loss = -np.nansum(np.log(np.abs(1 - wanted - scores))) / len(validation)
    assert reloaded_loss == pytest.approx(trained_loss, rel=0.05, abs=0.01)
    assert reloaded_loss < 1.5  # it starts near 3


@pytest.mark.parametrize("fixture", ["tiny_llama", "tiny_generative"])
def test_vllm_agrees_with_transformers(request, fixture):
    model, texts = request.getfixturevalue(fixture), [row["text"] for row in few_tag_rows(120, seed=3)]
    command = [ROOT / ".venv-vllm" / "bin" / "python", "-c", UNDER_VLLM, model]
    done = subprocess.run(
        command, input=json.dumps(texts), env=os.environ | VLLM_ON_CPU, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    engine, scores = json.loads(done.stdout)
    stage = sdoh_ray.load(model, precise=True).labeller
    plain = stage.scores(pa.array(texts))
    assert engine == "VllmEngine"
    assert present(stage, plain).sum() > 20
    assert (present(stage, np.array(scores)) == present(stage, plain)).all()
    np.testing.assert_allclose(np.array(scores)[:, :6], plain[:, :6], atol=0.05)  # bf16 against fp32
