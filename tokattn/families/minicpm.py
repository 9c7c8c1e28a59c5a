"""MiniCPM3: a dense model with latent attention."""

from typing import Any

from tokattn.families.family import Family, Fields
from tokattn.families.pieces import with_latent


def minicpm3(config: Any) -> Fields:
    return with_latent(config, mlp_bias=config.mlp_bias)


FAMILIES = {"minicpm3": Family(minicpm3)}
