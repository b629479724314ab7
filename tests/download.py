"""Fetch the hub models that the tests use, so that they can then run without a network."""

from sdoh_ray.loading import load
from sdoh_ray.models.hub import Pretrained
from sdoh_ray.training.settings import load_settings

load("starter").labeller.config.base.fetch()
for preset in ("encoder", "gate", "tiny-llama"):
    Pretrained.pin(load_settings(preset).base).fetch()
