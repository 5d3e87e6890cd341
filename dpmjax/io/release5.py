"""Reads the star models of voc-release5, which are grammars saved by MATLAB.

The start symbol has a rule for each component. Each symbol on its right has one deformation rule,
which leads to a filter. Weights sit in numbered blocks that mirrored components share.
"""

__lazy_modules__ = ["scipy.io"]

import io
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from dpmjax.errors import InputError
from dpmjax.features.hog import HOG
from dpmjax.features.plan import CELL_SIZE
from dpmjax.io.dataset import class_name
from dpmjax.io.matlab import only_variable
from dpmjax.models.model import Model
from dpmjax.models.star import PART_SIDE, StarComponent, StarGeometry

_DAMAGE = OSError, ValueError, TypeError, IndexError, struct.error, zlib.error
_REACH = 4
_PINNED = 100  # A spring this stiff holds the root in place whatever its filter gains by moving.


def read_release5(path: Path) -> Model:
    """Reads a `.mat` file that holds a mixture of stars in the variable `model`."""
    try:
        content = io.BytesIO(only_variable(path.read_bytes(), "model"))
        saved = scipy.io.loadmat(content, squeeze_me=True, struct_as_record=False)
    except InputError:
        raise
    except (scipy.io.matlab.MatReadError, *_DAMAGE) as error:
        raise InputError(f"not a MATLAB file, or a damaged one ({error})") from error
    if "model" not in saved:
        raise InputError("the MATLAB file has no variable named `model`")
    try:
        return _star(saved["model"])
    except InputError:
        raise
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"not a voc-release5 model, or a damaged one ({error})") from error


def _star(model: Any) -> Model:
    if model.type != "M":
        raise InputError("this is a grammar model, and dpmjax runs only mixtures of stars")
    if not hasattr(model, "blocks"):
        raise InputError("a model of voc-release4 or earlier: dpmjax reads those of voc-release5")
    features = model.features
    if (features.sbin, features.dim) != (CELL_SIZE, HOG.channels):
        raise InputError(f"its HOG cells must have {CELL_SIZE} pixels and {HOG.channels} channels")
    rules = np.atleast_1d(_nth(model.rules, model.start))
    star = Model(
        tuple(_component(model, rule) for rule in rules),
        label=class_name(getattr(model, "class")),
        reach=_REACH,
        extra_octave=bool(features.extra_octave),
        levels_per_octave=int(model.interval),
    )
    if not np.size(getattr(model, "bboxpred", [])):
        return star
    # A component that never fired in training has no predictor, and keeps its box.
    unchanged = np.zeros((4, 2 * len(star.components[0].filters) + 3))
    regression = [
        [each.x1, each.y1, each.x2, each.y2] if np.size(getattr(each, "x1", [])) else unchanged
        for each in np.atleast_1d(model.bboxpred)
    ]
    return Model(star.components, classes=star.classes, regression=np.array(regression, np.float32))


def _component(model: Any, rule: Any) -> StarComponent:
    if np.size(rule.rhs) < 2:
        raise InputError("the model has no parts: use the final model of the training run")
    moves = [_nth(model.rules, symbol) for symbol in rule.rhs]
    root, *parts = (_filter(model, move.rhs) for move in moves)
    pin, *costs = (_deformation(model, move) for move in moves)
    anchors = np.array(rule.anchor.tolist(), int)
    if {part.shape[:2] for part in parts} != {(PART_SIDE, PART_SIDE)}:
        raise InputError(f"its parts must have {PART_SIDE} x {PART_SIDE} cells")
    if (
        anchors[0].any()
        or (anchors[1:, 2] != 1).any()
        or pin[:, 0].min() < _PINNED
        or np.any(rule.shiftwindow)
        or tuple(rule.detwindow) != root.shape[:2]
        or any(np.any(_weights(model, move.loc)) for move in moves)
    ):
        raise InputError(
            "not a plain star: a fixed root that is the box, and parts an octave finer"
        )

    # Roots never stand in the pyramid's first octave, so its bias is not needed.
    offset = model.features.bias * sum(_weights(model, each.offset) for each in (rule, *moves))
    springs, slopes = np.moveaxis(np.array(costs), -1, 0)
    arrays = root, parts, springs, slopes, offset + _weights(model, rule.loc)[1:]
    geometry = StarGeometry(root.shape[:2], tuple((y, x) for x, y, _ in anchors[1:].tolist()))
    root, filters, springs, slopes, biases = (
        np.array(each, np.float32, order="C") for each in arrays
    )
    return StarComponent(root, filters, springs, slopes, biases, geometry)


def _filter(model: Any, symbol: int) -> np.ndarray:
    entry = _nth(model.filters, _nth(model.symbols, symbol).filter)
    weights = _weights(model, entry).reshape(*map(int, entry.size), HOG.channels, order="F")
    return np.asarray(HOG.mirrored(weights)) if entry.flip else weights


def _deformation(model: Any, rule: Any) -> np.ndarray:
    """Returns [2, 2]: spring and slope for y, then for x. Their moves run the other way to ours."""
    entry = getattr(rule, "def")
    x_spring, x_slope, y_spring, y_slope = _weights(model, entry)
    return np.array([[y_spring, -y_slope], [x_spring, x_slope if entry.flip else -x_slope]])


def _weights(model: Any, entry: Any) -> np.ndarray:
    return np.array(_nth(model.blocks, entry.blocklabel).w, float)


def _nth(items: Any, number: int) -> Any:
    """Indexes as MATLAB does, from 1."""
    if number < 1:
        raise IndexError(f"index {number}")
    return np.atleast_1d(items)[int(number) - 1]
