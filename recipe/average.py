"""Average the rounds' weights into one labeller, which errs less than any of them.

python recipe/average.py WORK_FOLDER
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from sdoh_ray.models.encoder import EncoderConfig
from sdoh_ray.models.folder import SPLITS, WEIGHTS

DOUBT = 0.7  # off each category's logit, since notes hold far fewer findings than the training rows


def main(work: Path) -> None:
    rounds, folder = sorted(work.glob("model-?")), work / "labeller"
    shutil.copytree(rounds[-1], folder, ignore=shutil.ignore_patterns(SPLITS))
    config = EncoderConfig.read(folder)
    categories = len(config.labels.categories)
    config.model_copy(update={"thresholds": [0.5] * categories}).write(folder)

    weights = [load_file(model / WEIGHTS) for model in rounds]
    mean = {name: np.mean([each[name] for each in weights], axis=0, dtype=np.float32) for name in weights[0]}
    mean["head.output.bias"][:categories] -= DOUBT
    save_file({name: array.astype(np.float16) for name, array in mean.items()}, folder / WEIGHTS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
