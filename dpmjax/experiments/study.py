"""What the experiments on hierarchies share: flags, and trained variants kept for reuse."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from absl import flags

from dpmjax.cli.command import Command, run
from dpmjax.cli.config_flag import declare_config
from dpmjax.errors import InputError
from dpmjax.experiments.results import Experiment
from dpmjax.io.dataset import Dataset, class_name
from dpmjax.io.model_file import load_model
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.workdir import train_in, training_seconds
from dpmjax.models.model import Model

_QUICK_PHOTOS = 6
_QUICK_CONFIG: dict[str, Any] = {
    "components": 1,
    "root_rows": None,
    "root_columns": None,
    "max_root_cells": 9,
    "levels_per_octave": 3,
    "rounds": 1,
    "mining_steps": 1,
    "mining_batch": 200,
    "cache_size": 400,
}


class Study(Experiment):
    """An experiment on hierarchies. Its `labels` are the classes to study."""

    def __init__(self, command: Command, name: str) -> None:
        flag = command.flag
        flag(flags.DEFINE_list, "label", [], "The classes. Default: the models', or else all.")
        flag(
            flags.DEFINE_list,
            "model",
            [],
            "Models to use for the config as it is, instead of training them.",
        )
        flag(
            flags.DEFINE_bool,
            "quick",
            False,
            "Use a few photos and a tiny model, to see that it runs.",
        )
        declare_config(command, TrainConfig())
        super().__init__(command)
        given = self.given
        self._folder /= "quick" if given.quick else ""
        if given.config.implied_family() == "star":
            raise InputError("this experiment needs a hierarchy, so config.family must be that")
        # The paper has no box regression.
        self._config = dataclasses.replace(
            given.config,
            family="hierarchy",
            features=given.config.features or "hog",
            box_regression=False,
            **(_QUICK_CONFIG if given.quick else {}),
        )
        self._models = {
            class_name(each.label): each.replace(regression=None, voting=0.0)
            for each in load_family(given.model, "hierarchy")
        }
        named = [label for label in self.test.labels if label] or ["object"]
        self.labels = list(map(class_name, given.label or self._models or named))
        self.test = self._sampled(self.test)
        self._claim(name)

    def model(self, label: str, **changes: Any) -> Model:
        """Returns the model of a class with some changes to the config, training it if need be."""
        folder, config = self._variant(label, changes)
        if config == self._config and label in self._models:
            return self._models[label]
        return train_in(folder, self._sampled(self._training), label, config)

    def training_seconds(self, label: str, **changes: Any) -> float | None:
        """Returns how long that model took to train, or None if it was given."""
        folder, config = self._variant(label, changes)
        given = config == self._config and label in self._models
        return None if given else training_seconds(folder)

    def _variant(self, label: str, changes: dict[str, Any]) -> tuple[Path, TrainConfig]:
        real = [f"{k}={v}" for k, v in sorted(changes.items()) if getattr(self._config, k) != v]
        name = quote(",".join([f"label={label}", *real]), safe="=,")
        if real:  # Experiments name their methods, so a variant skips the trial of them all.
            changes = changes | {"method": "cf"}
        return self._folder / "models" / name, dataclasses.replace(self._config, **changes)

    def _sampled(self, data: Dataset) -> Dataset:
        """Keeps, in a quick run, a few photos with each class and a few with no labels."""
        if not self.given.quick:
            return data
        kinds = [[p for p in data.photos if not p.boxes(name)[1].all()] for name in self.labels]
        kinds.append([photo for photo in data.photos if not photo.objects])
        photos = dict.fromkeys(photo for kind in kinds for photo in kind[:_QUICK_PHOTOS])
        return dataclasses.replace(data, photos=tuple(photos), origin=None)


def load_family(sources: Sequence[str], family: str) -> list[Model]:
    """Loads a model of each class in some files, all of which must be of one family."""
    models = [(source, each) for source in sources for each in load_model(source).split()]
    for source in (source for source, each in models if each.family != family):
        raise InputError(f"{source}: this experiment needs a {family} model, and it is not one")
    return [each for _, each in models]


def launch(
    main: Callable[[Command], None], doc: str | None, argv: Sequence[str] | None = None
) -> int:
    """Runs an experiment as a command, and returns the exit status."""
    return run(main, Command(doc, sys.argv[1:] if argv is None else argv))
