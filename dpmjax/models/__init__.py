"""Weights and geometry."""

from dpmjax.models.cascades import Cascade, Stages, StarCascade
from dpmjax.models.model import ObjectClass
from dpmjax.models.star import StarComponent, StarGeometry

__all__ = ["Cascade", "ObjectClass", "Stages", "StarCascade", "StarComponent", "StarGeometry"]
