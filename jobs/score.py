"""`sdoh score` as a Ray job: ray job submit --runtime-env jobs/env.yaml -- python score.py --help"""

import sys

from sdoh_ray.cli.main import main

main(["score", *sys.argv[1:]])
