"""What the experiments on bounds share: flags, and calibrated models that are kept for reuse."""

import hashlib
from pathlib import Path

from absl import flags

from dpmjax.cli.command import Command
from dpmjax.errors import InputError
from dpmjax.experiments.results import Experiment
from dpmjax.experiments.study import load_family
from dpmjax.io.dataset import Dataset
from dpmjax.io.model_file import load_model, model_digest, save_model
from dpmjax.learning.calibration import with_cascade
from dpmjax.models.model import Model


class BoundsStudy(Experiment):
    """An experiment on star models. Its `models` are those given, one for each class."""

    def __init__(self, command: Command, name: str) -> None:
        flag = command.flag
        flag(
            flags.DEFINE_list,
            "model",
            None,
            "Star models, or folders of them. Commas join several.",
        )
        flag(flags.DEFINE_integer, "photos", 1000, "At most this many test photos.", 1)
        flag(
            flags.DEFINE_integer, "calibration_photos", 300, "At most this many to calibrate on.", 1
        )
        super().__init__(command, required=["model"])
        self.models = [model for source in self.given.model for model in models_at(source)]
        self.test = self.test.spread(self.given.photos)
        self._claim(name)

    def calibrated(self, model: Model) -> Model:
        """Returns a model with thresholds for its cascades, learning them once if it has none."""
        if model.cascade:
            return model
        data = self._training.spread(self.given.calibration_photos)
        return calibrated_once(model, data, self._folder)


def calibrated_once(model: Model, data: Dataset, workdir: Path) -> Model:
    """Learns a model's cascade from some photos, unless a folder already holds the result."""
    digest = hashlib.sha256(ascii([model_digest(model), [p.path for p in data.photos]]).encode())
    path = workdir / "calibrated" / f"{digest.hexdigest()[:16]}.safetensors"
    if not path.exists():
        save_model(with_cascade(model, data), path)
    return load_model(path)


def models_at(source: str) -> list[Model]:
    """Loads a model, or those of a folder but for the grammar that voc-release5 keeps there."""
    if not Path(source).is_dir():
        return load_family([source], "star")
    files = (path for path in Path(source).iterdir() if path.suffix in (".mat", ".safetensors"))
    if not (found := sorted(str(path) for path in files if "grammar" not in path.stem)):
        raise InputError(f"{source}: no models in this folder")
    return load_family(found, "star")
