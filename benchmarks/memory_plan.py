"""The memory that `sdoh train` plans for an LLM, beside the peak of a real worker on a CPU.

python benchmarks/memory_plan.py
"""

import csv
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import ROOT, SDOH, row

RUNS = {
    "batches of 32": [],
    "with gradient checkpointing, rank 64": ["--set=gradient_checkpointing=true", "--set=lora_rank=64"],
    "ZeRO-3 on two workers, with gradient checkpointing": [
        "--set=gradient_checkpointing=true",
        "--set=deepspeed=true",
        "--workers=2",
    ],
}


def measure(data: Path, options: list[str], model: Path) -> tuple[str, str]:
    command = [*SDOH, "train", data, "-o", model, "--preset", "starter-llama", "--set=batch_size=32", *options]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True), 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):
            for child in process.children(recursive=True):
                if "RayTrainWorker" in "".join(child.cmdline()):
                    peak = max(
                        peak, int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1])
                    )
        time.sleep(0.5)
    printed = process.stderr.read()
    assert process.returncode == 0, printed
    return re.search(r"about ([\d.]+) GiB", printed)[1], f"{peak / 2**20:.1f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, (ROOT / "sdoh_ray/written/dictated.csv").open(newline="") as file:
        few = Path(folder, "few.csv")
        with few.open("w", newline="") as out:
            csv.writer(out).writerows(list(csv.reader(file))[::13])
        row("SmolLM2-135M", "planned GiB", "measured GiB")
        for number, (name, given) in enumerate(RUNS.items()):
            row(name, *measure(few, given, Path(folder, str(number))))
