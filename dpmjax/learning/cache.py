"""The examples that the solver sees: one for each positive, and a bounded set of negatives."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from dpmjax._runtime.packing import packable
from dpmjax.learning.solver import Problem
from dpmjax.learning.vectors import Example


@packable
class NegativeKey(NamedTuple):
    """Names a negative. All placements in one root neighbourhood share one hinge term.

    Attributes:
        neighbourhood: The background's number, the component, the level, and the block's y and x.
        placement: A digest of the flip and the places.
    """

    neighbourhood: tuple[int, ...]
    placement: int


class ExampleCache:
    """Preallocated slots: the positives first, in their given order, then the negatives.

    While the positives are `warped` crops, they are no placements that detection could find.
    """

    def __init__(self, positives: int, negatives: int, width: int) -> None:
        self.positives, self.warped = positives, False
        slots = positives + negatives
        self.features = _aligned_zeros(slots, width)
        self.components = np.zeros(slots, np.int32)
        self.signs = np.zeros(slots, np.float32)
        self._slots: dict[NegativeKey, int] = {}
        self._free = list(reversed(range(positives, slots)))

    def keys(self) -> frozenset[NegativeKey]:
        """Returns the names of the negatives held now."""
        return frozenset(self._slots)

    def slots_from(self, backgrounds: Container[int]) -> list[int]:
        """Returns the slots of the negatives that were mined in some backgrounds, by number."""
        return [slot for key, slot in self._slots.items() if key.neighbourhood[0] in backgrounds]

    @property
    def negatives(self) -> int:
        """The number of negatives held."""
        return len(self._slots)

    def set_positive(self, slot: int, example: Example) -> None:
        """Replaces the placement of a positive."""
        self._write(slot, example, 1)

    def offer_positive(self, slot: int, example: Example, weights: np.ndarray) -> bool:
        """Replaces it only if the new one scores higher: a search may miss the old one."""
        new = weights[example.component] @ example.features
        better = not self.signs[slot] or new > weights[self.components[slot]] @ self.features[slot]
        if better:
            self.set_positive(slot, example)
        return bool(better)

    def add_negative(self, key: NegativeKey, example: Example) -> bool:
        """Adds a negative, unless it is held already or there is no room."""
        if key in self._slots or not self._free:
            return False
        self._slots[key] = self._free.pop()
        self._write(self._slots[key], example, -1)
        return True

    def evict(self, scores: np.ndarray, below: float, room: int) -> None:
        """Drops negatives that score under `below`, and then the easiest until there is `room`."""
        scores = np.asarray(scores)
        for key, slot in sorted(self._slots.items(), key=lambda item: scores[item[1]]):
            if scores[slot] >= below and len(self._free) >= room:
                break
            del self._slots[key]
            self._free.append(slot)
            self.signs[slot] = 0
        # Reusing the lowest slots leaves the pages of the others untouched.
        self._free.sort(reverse=True)

    def problem(
        self, positive_cost: float, negative_cost: float, floor: np.ndarray, smoothing: float
    ) -> Problem:
        """Returns the solver's view of the cache. It shares the cache's memory."""
        terms = np.arange(len(self.signs), dtype=np.int32)
        first_slots: dict[tuple[int, ...], int] = {}
        for key, slot in self._slots.items():
            terms[slot] = first_slots.setdefault(key.neighbourhood, slot)
        costs = np.where(self.signs > 0, positive_cost, negative_cost).astype(np.float32)
        temperature = np.array(smoothing, np.float32)
        return Problem(self.features, self.components, self.signs, terms, costs, floor, temperature)

    def state(self) -> dict[str, np.ndarray]:
        """Returns what `restore` needs. It shares the cache's memory."""
        end = max(self._slots.values(), default=self.positives - 1) + 1
        keys = [(slot, key.placement, *key.neighbourhood) for key, slot in self._slots.items()]
        columns = {name: getattr(self, name)[:end] for name in ("features", "components", "signs")}
        return columns | {"keys": np.array(keys, np.int64)}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Refills a new cache as another stood after `evict`."""
        for name in ("features", "components", "signs"):
            getattr(self, name)[: len(state[name])] = state[name]
        rows = state["keys"].tolist()
        self._slots = {NegativeKey(tuple(near), placement): slot for slot, placement, *near in rows}
        self._free = sorted(set(self._free) - set(self._slots.values()), reverse=True)

    def _write(self, slot: int, example: Example, sign: int) -> None:
        self.components[slot], self.features[slot] = example
        self.signs[slot] = sign


def _aligned_zeros(rows: int, width: int) -> np.ndarray:
    """Allocates float16 on a 64-byte boundary, where JAX's CPU backend uses it without a copy."""
    raw = np.zeros(rows * width + 32, np.float16)
    start = -raw.ctypes.data % 64 // raw.itemsize
    return raw[start : start + rows * width].reshape(rows, width)
