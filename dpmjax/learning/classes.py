"""Trains several classes one after another, on the same features, and joins them in one model."""

import collections
import dataclasses
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpmjax.detection.boxes import iou
from dpmjax.detection.rivals import BACKGROUND, SAME_OBJECT
from dpmjax.errors import InputError, Unlearnable
from dpmjax.io.dataset import UNNAMED, Dataset, class_name
from dpmjax.models.model import Model
from dpmjax.notes import counted, note

FEWEST_BOXES = 3
POOR_AP = 0.7
_MISLABELLED = 0.02  # The share of boxes that may have a rival's label too.

Labels = str | Sequence[str] | None


class Trained(NamedTuple):
    """A finished model.

    Attributes:
        model: The model.
        ap: On photos that it has not learned from, if that was measured.
        summary: The last lines for the user on all its classes.
        left_out: A sentence for each class that could not be trained.
    """

    model: Model
    ap: float | None = None
    summary: Sequence[str] = ()
    left_out: Sequence[str] = ()


def classes_in(data: Dataset, label: Labels) -> tuple[Dataset, list[str]]:
    """Returns the data and the classes to train: those named, or else all that have boxes."""
    if label is None:
        labels = list(filter(None, data.labels)) or ["object"]
    elif isinstance(label, str):
        labels = [label]
    elif not label:
        raise InputError("the list of classes is empty: name some, or give None for all")
    else:
        labels = list(dict.fromkeys(map(class_name, label)))
    if UNNAMED in data.labels and len(data.labels) > 1 and (label is None or len(labels) > 1):
        data = _ignoring_unnamed(data)
    for each in labels if label is not None or len(labels) == 1 else ():
        data.require(each)
    return data, labels


def earlier_class(init: Model | None, label: str) -> Model | None:
    """Returns the class of that name in an earlier model, if it has one."""
    classes = init.split() if init else []
    return next((each for each in classes if class_name(each.label) == class_name(label)), None)


def train_classes(
    data: Dataset, labels: Sequence[str], train: Callable[[str], Trained], init: Model | None
) -> Trained:
    """Joins what `train(label)` makes of each class, and the other classes of an earlier model."""
    trained: dict[str, Trained] = {}
    left_out = []
    for label in labels:
        try:
            if len(labels) > 1 and (boxes := data.count(label)) < FEWEST_BOXES:
                raise Unlearnable(
                    counted(f"it has # usable box[/es], and needs {FEWEST_BOXES}", boxes)
                )
            trained[class_name(label)] = train(label)
        except Unlearnable as error:
            if len(labels) == 1:
                raise
            left_out.append(f"{label} is not trained: {error}")
    if not trained:
        raise InputError(f"{data.name}: no class can be trained. {'. '.join(left_out)}")
    before = {class_name(each.label): each for each in (init.split() if init else ())}
    models = before | {label: each.model for label, each in trained.items()}
    known = {label: each.rivals for label, each in before.items()}
    model = Model.joined(_with_rivals(models, data, known))

    aps = {label: each.ap for label, each in trained.items() if each.ap is not None}
    ap, summary = float(np.mean([*aps.values()])) if aps else None, []
    if kept := [label for label in before if label not in trained]:
        summary.append(f"kept from the earlier model: {', '.join(kept)}")
    if len(labels) > 1 and aps:
        each = ", ".join(f"{label} {own:.3f}" for label, own in aps.items())
        summary.append(f"mean AP {ap:.3f} on photos that it has not learned from: {each}")
    return Trained(model, ap, summary, left_out)


def advice(trained: Trained, data: Dataset, label: Labels, folder: Path | None = None) -> list[str]:
    """Says that a model without a network is poor, if it is, and how to train a better one."""
    if trained.ap is None or trained.ap >= POOR_AP or trained.model.pooled:
        return []
    way = 'train(..., features="dinov2")'
    if folder and (origin := data.origin):
        flags = {
            "data": origin.path,
            "images": origin.images,
            "split": len(origin.splits) > 1 and data.split,
            "ignore_exif": origin.ignore_exif,
            "label": label if isinstance(label, str) else ",".join(label or ()),
            "workdir": f"{folder if folder.name else folder.resolve()}-dinov2",
            "features": "dinov2",
        }
        way = shlex.join(["dpmjax", "train", *(f"--{n}={v}" for n, v in flags.items() if v)])
    return [
        f"an AP of {trained.ap:.2f} is poor. A pretrained network usually does far better, after "
        f"one download of 88 MB: {way}"
    ]


def _with_rivals(
    models: dict[str, Model], data: Dataset, known: dict[str, tuple[str, ...]]
) -> list[Model]:
    """Makes rivals of the classes whose boxes are never on one object, as a rider's can be."""
    counts: collections.Counter = collections.Counter()
    for photo in data.photos:
        names = [class_name(each.label) for each in photo.objects]
        boxes = np.reshape([each.box for each in photo.objects], (-1, 4))
        counts.update(names)
        for name, box in zip(names, boxes, strict=True) if len(set(names)) > 1 else ():
            shared = np.flatnonzero(iou(box[None], boxes)[0] > SAME_OBJECT)
            counts.update({(name, names[other]) for other in shared})

    def are_rivals(one: str, other: str) -> bool:
        if not (fewer := min(counts[one], counts[other])):  # These labels cannot tell.
            return models[other].label in known.get(one, ())
        return one != other and max(counts[one, other], counts[other, one]) <= _MISLABELLED * fewer

    def contending(name: str, model: Model) -> Model:
        rivals = tuple(each.label for other, each in models.items() if are_rivals(name, other))
        # Under that, the threshold would let a loser through.
        least = BACKGROUND if rivals else -np.inf
        return model.replace(rivals=rivals, threshold=max(model.threshold, least))

    return list(map(contending, models, models.values()))


def _ignoring_unnamed(data: Dataset) -> Dataset:
    """Marks as difficult the boxes without a name, which would count as every class."""
    paths = [p.path for p in data.photos for each in p.objects if class_name(each.label) == UNNAMED]
    photos = (
        dataclasses.replace(
            photo,
            objects=tuple(
                each if class_name(each.label) else each._replace(difficult=True)
                for each in photo.objects
            ),
        )
        for photo in data.photos
    )
    return data.with_photos(
        photos, note("# box[/es] [has/have] no class, and [is/are] ignored", paths)
    )
