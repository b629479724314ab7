"""`sdoh crossval` as a Ray job: ray job submit --runtime-env jobs/env.yaml -- python crossval.py --help"""

import sys

from sdoh_ray.cli.main import main

main(["crossval", *sys.argv[1:]])
