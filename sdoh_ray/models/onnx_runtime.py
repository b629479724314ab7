"""Run an encoder on CPUs, from ONNX files that are exported once per machine."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa

from sdoh_ray.models.encoder import Batch
from sdoh_ray.models.folder import fingerprint
from sdoh_ray.storage import cached

_EXPORT_VERSION = 1  # raise it when the exported graphs change


def exported(folder: Path) -> Path:
    """The cached folder of a model's `fp32.onnx` and `int8.onnx`."""

    def build(draft: Path) -> None:
        from sdoh_ray.models.onnx_export import export

        export(folder, draft)

    return cached(f"onnx/{fingerprint(folder)}-{_EXPORT_VERSION}", build)


class OnnxRuntime:
    """Batches hold windows of one length and no padding, so a window's logits are the same in any batch."""

    batch_tokens = 768
    padded = False

    def __init__(self, folder: Path) -> None:
        self.folder = exported(folder)
        # Batches this small scale better side by side than split across cores. Ray sets the count per actor.
        self.threads = ThreadPoolExecutor(pa.cpu_count())

    @cached_property
    def fast(self) -> onnxruntime.InferenceSession:
        return _session(self.folder / "int8.onnx")

    @cached_property
    def plain(self) -> onnxruntime.InferenceSession:
        return _session(self.folder / "fp32.onnx")

    def logits(self, batches: Iterable[Batch], precise: bool) -> list[np.ndarray]:
        session = self.plain if precise else self.fast
        names = [given.name for given in session.get_inputs()]

        def run(batch: Batch) -> np.ndarray:
            return session.run(None, {name: getattr(batch, name) for name in names})[0]

        return list(self.threads.map(run, batches))


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would keep a plan for every shape of batch
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
