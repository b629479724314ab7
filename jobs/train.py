"""`sdoh train` as a Ray job: ray job submit --runtime-env jobs/env.yaml -- python train.py --help"""

import sys

from sdoh_ray.cli.main import main

main(["train", *sys.argv[1:]])
