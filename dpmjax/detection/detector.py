"""From photos to labelled boxes."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Unpack

import jax
import numpy as np

from dpmjax.chunks import Array
from dpmjax.detection.detections import Detections, merge
from dpmjax.detection.hierarchy_search import HierarchySearch
from dpmjax.detection.layout import lay_out
from dpmjax.detection.model_search import ModelSearch, Piece
from dpmjax.detection.scan import scan
from dpmjax.detection.settings import Options, Settings, settings_for
from dpmjax.detection.star_search import StarSearch
from dpmjax.errors import InputError
from dpmjax.features.plan import Plan
from dpmjax.features.pyramid import Pyramid
from dpmjax.hosts import on_all_hosts
from dpmjax.io.images import as_rgb
from dpmjax.models.families import Model
from dpmjax.models.star import Star


def detect(model: Model | Sequence[Model], image: Array, **options: Unpack[Options]) -> Detections:
    """Finds objects in `image` [height, width, 3], uint8 RGB. Several models share one pyramid."""
    return Detector(model, **options)(image)


def detect_many(
    model: Model | Sequence[Model], images: Iterable[Array], **options: Unpack[Options]
) -> Iterator[Detections]:
    """Is `detect` for each of `images`, which may differ in size. Results come in order."""
    # Images wait their turn as copies, since a video reader may refill one array for every frame.
    return on_all_hosts(Detector(model, **options), map(np.array, images))


class Detector:
    """Models and options, checked and moved to the device once. Call it with an image.

    Attributes:
        models: The models, in the order given.
        settings: The options as they apply to each.
    """

    def __init__(self, model: Model | Sequence[Model], **options: Unpack[Options]) -> None:
        self.models = list(model) if isinstance(model, Sequence) else [model]
        if not self.models or not all(isinstance(each, Model) for each in self.models):
            raise InputError("give one or more models, as `dpmjax.load_model` returns them")
        self.settings = [settings_for(each, options) for each in self.models]
        pairs = zip(map(_Snapshot, self.models), self.settings, strict=True)
        self._searches = list(itertools.starmap(_prepared, pairs))
        # Searches can share a pyramid if they agree on its density and its finest cells.
        extra = {each.target.per_octave for each in self._searches if each.extra_octave}
        self._groups = collections.defaultdict(list)
        for search in self._searches:
            per_octave = search.target.per_octave
            extra_octave = per_octave in extra and search.extra_octave is not False
            self._groups[per_octave, extra_octave].append(search)

    def __call__(self, image: Array) -> Detections:
        """Returns the detections of all models together, best first."""
        return merge(self.by_model(image))

    def by_model(self, image: Array) -> list[Detections]:
        """Returns each model's detections."""
        pixels = as_rgb(image)
        found: dict[ModelSearch, Detections] = {}
        for (_, extra_octave), searches in self._groups.items():
            for attempt in itertools.count():
                results = _search_together(searches, pixels, extra_octave, attempt)
                for search, (detections, _) in results.items():
                    # Of an earlier, incomplete attempt only the work remains.
                    earlier = [found[search][:0]] if attempt else []
                    found[search] = merge([*earlier, detections])
                if not (searches := [search for search in searches if not results[search][1]]):
                    break
        return [found[search] for search in self._searches]

    def pyramid_plans(self, image_shape: tuple[int, ...]) -> list[list[Plan]]:
        """Returns the pieces of each pyramid that is built for an image of some shape."""
        shape = image_shape[0], image_shape[1]
        return [
            lay_out(shape, tuple(search.target for search in searches), extra_octave)[0]
            for (_, extra_octave), searches in self._groups.items()
        ]


class _Snapshot:
    """A model, compared by what it holds now: its arrays may be changed in place later."""

    def __init__(self, model: Model) -> None:
        self.model = jax.tree.map(np.array, model)
        arrays, structure = jax.tree.flatten(self.model)
        self._content = structure, *((each.shape, each.dtype, each.tobytes()) for each in arrays)

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self._content == other._content


@functools.lru_cache(maxsize=32)
def _prepared(snapshot: _Snapshot, settings: Settings) -> ModelSearch:
    """Keeps recent searches, since preparing a star takes a tenth as long as running it."""
    model = snapshot.model
    if isinstance(model, Star):
        return StarSearch(model, settings)
    return HierarchySearch(model, settings)


def _search_together(
    searches: list[ModelSearch], image: np.ndarray, extra_octave: bool, attempt: int
) -> dict[ModelSearch, tuple[Detections, bool]]:
    """Runs searches on one pyramid. Returns what each one's `finish` does."""
    targets = tuple(search.target for search in searches)
    plans, places = lay_out((image.shape[0], image.shape[1]), targets, extra_octave)

    def visit(pyramid: Pyramid, index: int) -> list:
        piece = Piece(pyramid, {})
        pairs = zip(searches, places[index], strict=True)
        return [search.visit(piece, own, attempt) for search, own in pairs]

    def revisit(found: list[list]) -> Callable[[Pyramid, int], list]:
        visits = [
            each.second_visit([piece[i] for piece in found]) for i, each in enumerate(searches)
        ]
        return lambda pyramid, index: [second(pyramid, index) for second in visits]

    found = scan(image, plans, visit, revisit if any(each.revisits for each in searches) else None)
    return {
        search: search.finish(image.shape, plans, [piece[i] for piece in found])
        for i, search in enumerate(searches)
    }
