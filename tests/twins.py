"""Slow, obvious versions of the fast functions, in double precision."""

import itertools
import math

import numpy as np


def resize(image, scale):
    """Averages areas when shrinking, and interpolates linearly when enlarging."""
    for axis in (0, 1):
        old = image.shape[axis]
        new = math.floor(old * scale + 0.5)
        weights = np.zeros((new, old))
        radius = max(old / new, 1) / 2
        for target, source in itertools.product(range(new), range(old)):
            centre = (target + 0.5) * old / new
            overlap = min(centre + radius, source + 1) - max(centre - radius, source)
            weights[target, source] = max(overlap, 0)
        weights /= weights.sum(axis=1, keepdims=True)
        image = np.moveaxis(np.tensordot(weights, image, (1, axis)), 0, axis)
    return image


def hog(image, cell):
    image = image.astype(float)
    height, width, _ = image.shape
    rows, columns = math.floor(height / cell + 0.5), math.floor(width / cell + 0.5)
    angles = np.arange(9) * np.pi / 9
    units = np.round(np.stack([np.cos(angles), np.sin(angles)], axis=1), 4)
    histograms = np.zeros((rows + 2, columns + 2, 18))
    for y, x in itertools.product(range(1, rows * cell - 1), range(1, columns * cell - 1)):
        v, u = min(y, height - 2), min(x, width - 2)
        dx, dy = image[v, u + 1] - image[v, u - 1], image[v + 1, u] - image[v - 1, u]
        colour = np.argmax(dx**2 + dy**2)
        dots = units[:, 0] * dx[colour] + units[:, 1] * dy[colour]
        best = np.argmax(abs(dots))
        (top, down), (left, right) = (divmod((at + 0.5) / cell + 0.5, 1) for at in (y, x))
        shares = np.outer([1 - down, down], [1 - right, right]) * np.hypot(dx, dy)[colour]
        top, left = int(top), int(left)
        histograms[top : top + 2, left : left + 2, best + 9 * (dots[best] < 0)] += shares
    signed = histograms[1:-1, 1:-1]
    unsigned = signed[..., :9] + signed[..., 9:]
    features = np.zeros((max(rows - 2, 0), max(columns - 2, 0), 32))
    for y, x in np.ndindex(features.shape[:2]):
        for block, (v, u) in enumerate([(y + 1, x + 1), (y, x + 1), (y + 1, x), (y, x)]):
            norm = np.sqrt(np.sum(unsigned[v : v + 2, u : u + 2] ** 2) + 1e-4)
            clipped = np.minimum(signed[y + 1, x + 1] / norm, 0.2)
            features[y, x, :18] += clipped / 2
            features[y, x, 18:27] += np.minimum(unsigned[y + 1, x + 1] / norm, 0.2) / 2
            features[y, x, 27 + block] = 0.2357 * clipped.sum()
    return features


class BruteForce:
    """Enumerates the placements of a component, given padded levels from the root's down."""

    def __init__(self, component, levels, padding):
        self.component, self.levels, self.padding = component, levels, padding
        self.geometry = component.geometry
        reach = self.geometry.window // 2
        self.moves = np.array(list(itertools.product(range(-reach, reach + 1), repeat=2)))
        self.choices = np.array(list(itertools.product(range(len(self.moves)), repeat=4)))

    def response(self, part, depth, place):
        (y, x), (rows, columns) = np.add(place, self.padding), self.geometry.shape
        return np.sum(
            self.levels[depth][y : y + rows, x : x + columns] * self.component.filters[part]
        )

    def anchors(self, place):
        rows, columns = self.geometry.shape
        return 2 * np.array(place) + [(0, 0), (0, columns), (rows, columns), (rows, 0)]

    def arrange(self, parent, place, value):
        """Tries every joint move of a part's four children. Returns the best total and places."""
        totals = np.zeros(len(self.choices))
        for sibling, anchor in enumerate(self.anchors(place)):
            link = 4 * parent + sibling
            values = np.array([value(link + 1, anchor + move) for move in self.moves])
            own, following = (self.moves[self.choices[:, s]] for s in (sibling, (sibling + 1) % 4))
            totals += values[self.choices[:, sibling]] - own**2 @ self.component.springs[link]
            totals -= (own - following) ** 2 @ self.component.laterals[link]
        return totals.max(), self.anchors(place) + self.moves[self.choices[totals.argmax()]]

    def exact(self, root):
        def subtree(part, depth, place):
            own = self.response(part, depth, place)
            if depth + 1 == self.geometry.depth:
                return own
            return own + self.arrange(part, place, lambda c, at: subtree(c, depth + 1, at))[0]

        return self.component.bias + subtree(0, 0, root)

    def greedy(self, root):
        """Fixes each depth on its own filters before looking deeper. Returns score and places."""
        score, places, depths = self.component.bias + self.response(0, 0, root), [root], [0]
        for parent in range(self.geometry.filter_count // 4):
            depth = depths[parent] + 1
            gain, children = self.arrange(
                parent, places[parent], lambda c, at, d=depth: self.response(c, d, at)
            )
            score, places, depths = score + gain, [*places, *children], depths + [depth] * 4
        return score, np.array(places)

    def rigid(self, root):
        """Tries every sequence of moves that all the parts of a depth share."""
        best = -np.inf
        for moves in itertools.product(self.moves, repeat=self.geometry.depth - 1):
            score, places, part = self.component.bias + self.response(0, 0, root), [root], 1
            for depth, move in enumerate(moves, 1):
                places = [anchor + move for place in places for anchor in self.anchors(place)]
                for place in places:
                    score += self.response(part, depth, place)
                    score -= move**2 @ self.component.springs[part - 1]
                    part += 1
            best = max(best, score)
        return best


def correlate(cells, weights):
    """Scores a filter [rows, columns, channels] wherever it fits."""
    windows = np.lib.stride_tricks.sliding_window_view(cells, weights.shape)[:, :, 0]
    return np.einsum("yxijc,ijc->yx", windows, weights.astype(float))


def star_scores(model, pyramid, entry):
    """Returns {(component, y, x): (score, part places)} in one level, by voc-release5's rules."""
    shapes = np.array([each.shape for each in model.geometries])
    padding, smallest = shapes.max(axis=0), np.minimum(shapes.min(axis=0), 6)
    coarse, fine = (pyramid.level(e, padding) for e in (entry, pyramid.levels.finer[entry]))
    finest_octave = pyramid.levels.cell_size[entry] < (8 if model.extra_octave else 16)
    found = {}
    for number, component in enumerate(model.components):
        parts = [correlate(fine, weights) for weights in component.filters]
        places = np.stack(np.indices(parts[0].shape), axis=-1)
        for root, score in np.ndenumerate(correlate(coarse, component.root)):
            anchors = 2 * np.array(root) + component.geometry.anchors - padding
            if (anchors < 0).any() or (anchors > np.array(fine.shape[:2]) - smallest).any():
                continue
            score, chosen = score + component.biases[0 if finest_octave else 1], []
            for part, anchor in enumerate(anchors):
                moves = places - anchor
                gains = (
                    parts[part]
                    - moves**2 @ component.springs[part]
                    - moves @ component.slopes[part]
                )
                if model.reach is not None:
                    gains[abs(moves).max(axis=-1) > model.reach] = -np.inf
                score += gains.max()
                chosen.append(np.unravel_index(gains.argmax(), gains.shape) - padding)
            if score > -np.inf:
                found[number, *(root - padding).tolist()] = score, np.array(chosen)
    return found


def star_placement_score(model, pyramid, number, entry, places):
    """Adds up one placement [1 + parts, 2], cell by cell."""
    component, margin = model.components[number], 40
    finest_octave = pyramid.levels.cell_size[entry] < (8 if model.extra_octave else 16)
    score = component.biases[0 if finest_octave else 1]
    coarse, fine = (
        pyramid.level(e, (margin, margin)) for e in (entry, pyramid.levels.finer[entry])
    )
    for index, (weights, (y, x)) in enumerate(
        zip([component.root, *component.filters], places + margin, strict=True)
    ):
        cells = fine if index else coarse
        score += np.sum(weights * cells[y : y + weights.shape[0], x : x + weights.shape[1]])
    moves = places[1:] - 2 * places[0] - component.geometry.anchors
    assert model.reach is None or abs(moves).max() <= model.reach
    return score - np.sum(component.springs * moves**2 + component.slopes * moves)
