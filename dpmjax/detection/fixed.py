"""Detection as one pure function with fixed shapes, for a caller's own `jit` and `vmap`."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, Unpack

import chex
import jax.numpy as jnp

from dpmjax._kernels.arrays import Array
from dpmjax._kernels.loops import on_any_device
from dpmjax._kernels.resample import pack_photo
from dpmjax._runtime.compilation import Bundle, compiled
from dpmjax.detection.detections import Detections, merge
from dpmjax.detection.finder import Finder
from dpmjax.detection.layout import Sampling, Target, needed_levels
from dpmjax.detection.rivals import contested
from dpmjax.detection.searcher import Searcher, grouped, searcher_for
from dpmjax.detection.settings import Options, settings_for
from dpmjax.errors import InputError
from dpmjax.features.base import Features
from dpmjax.features.networks.network import Network
from dpmjax.features.plan import Plan, check_size
from dpmjax.features.pyramid import Pyramid, build_pyramid
from dpmjax.io.model_file import ModelLike, as_model

# A whole pyramid's plan, and each target's roots in it.
Tables = tuple[Plan, list[list[Any]]]


def detect_fixed(
    model: ModelLike,
    image: Array,
    *,
    max_detections: int = 100,
    max_candidates: int = 4096,
    **options: Unpack[Options],
) -> Detections:
    """Is `detect` as a pure function. The weights, the image and the threshold may be traced.

    Args:
        model: A model of one or many classes, or a name or path.
        image: [height, width, 3] RGB from 0 to 255, of any dtype.
        max_detections: The rows of the result. Those past its `count` score minus infinity.
        max_candidates: How many of each class's best placements are suppressed and vote. If more
            beat the threshold, the result is marked as `overflowed`.
        **options: See `Options`.
    """
    chex.assert_shape(image, (None, None, 3))
    if not all(
        isinstance(each, Integral) and each >= 1 for each in (max_detections, max_candidates)
    ):
        raise InputError("max_detections and max_candidates must be whole numbers from 1")
    searchers = [searcher_for(e, settings_for(e, options)) for e in as_model(model).split()]
    found: dict[Searcher, Detections] = {}
    for sampling, group in grouped(searchers):
        tables = plan_whole(image.shape, tuple(each.target for each in group), sampling)
        encoders = {each.encoding: each.encoder for each in group if each.encoder}
        stages = partial(
            _detect,
            shape=image.shape[:2],
            encode=tuple(function for function, _ in encoders.values()),
            uses=tuple([*encoders, None].index(each.encoding) for each in group),
            room=int(max_candidates),
            most=int(max_detections),
        )
        finders, bases = [each.finder for each in group], [each[1] for each in encoders.values()]
        features = group[0].model.features
        arguments = (
            features,
            finders,
            bases,
            Bundle.of(tables),
            source_of(features, image, tables[0]),
        )
        found |= dict(zip(group, on_any_device(stages, *arguments), strict=True))
    by_class = [each.named(found[each]) for each in searchers]
    return merge(contested(by_class, searchers), max_detections)


def plan_whole(
    image_shape: tuple[int, ...], targets: tuple[Target, ...], sampling: Sampling
) -> Tables:
    """Plans one pyramid with all the levels that some targets need, and no room to spare."""
    check_size(shape := (image_shape[0], image_shape[1]))
    if sampling.pooled:
        plan: Any = sampling.plan_pooled(shape, targets)
    else:
        check_size(sampling.finest_shape(shape, targets), " once enlarged, and is taken whole")
        plan = sampling.plan(shape, needed_levels(shape, targets) or {0})
    return plan, [each.roots(plan.levels, each.root_levels(shape)) for each in targets]


def source_of(features: Features, image: Array, plan: Any) -> Array:
    """Returns what a whole pyramid is made from: a network's feature map, or else the image."""
    if isinstance(features, Network):
        return features.feature_map(jnp.asarray(image), plan.grid).cells
    return image


def whole_pyramid(features: Features, source: Array, plan: Any) -> Pyramid:
    """Is `build_pyramid` for what `source_of` returns."""
    if not isinstance(features, Network):
        source = pack_photo(jnp.asarray(source), math.prod(source.shape[:2]))
    return build_pyramid(features, source, plan)


@partial(compiled, static_argnames=("shape", "encode", "uses", "room", "most"))
def _detect(
    features: Features,
    finders: list[Finder],
    bases: list[Array],
    tables: Bundle[Tables],
    source: Array,
    *,
    shape: tuple[int, ...],
    encode: tuple[Callable, ...],
    uses: tuple[int, ...],
    room: int,
    most: int,
) -> list[Detections]:
    """Goes from pixels to each class's boxes. A class `uses` one of the encodings, or none."""
    plan, roots = tables.opened()
    pyramid = whole_pyramid(features, source, plan)
    encoded = [*(each(basis, pyramid) for each, basis in zip(encode, bases, strict=True)), None]
    return [
        finder.find(pyramid, own, encoded[number], shape, room, most)
        for finder, own, number in zip(finders, roots, uses, strict=True)
    ]
