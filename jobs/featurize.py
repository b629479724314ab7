"""`sdoh featurize` as a Ray job: ray job submit --runtime-env jobs/env.yaml -- python featurize.py --help"""

import sys

from sdoh_ray.cli.main import main

main(["featurize", *sys.argv[1:]])
