"""`sdoh ablate` as a Ray job: ray job submit --runtime-env jobs/env.yaml -- python ablate.py --help"""

import sys

from sdoh_ray.cli.main import main

main(["ablate", *sys.argv[1:]])
