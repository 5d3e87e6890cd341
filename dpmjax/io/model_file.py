"""Models as safetensors files, which hold arrays and text and never run code.

docs/model-file.md describes the format.
"""

import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from dpmjax.errors import InputError
from dpmjax.features.base import Features, Given
from dpmjax.features.kinds import as_features
from dpmjax.io.files import PathLike, as_path, naming, write_file
from dpmjax.io.model_codecs import decode, encode, fitted, require
from dpmjax.io.release5 import read_release5
from dpmjax.models.model import Model
from dpmjax.notes import say

ModelLike = Model | PathLike

MODEL_FILE = "model.safetensors"  # In a work folder.
MAX_MODEL_BYTES = 256 * 2**20

_TOO_LARGE = f"a model file may have at most {MAX_MODEL_BYTES >> 20} MB"
_BUNDLED = Path(__file__).parents[1] / "pretrained"


def bundled_models() -> dict[str, Path]:
    """Returns the bundled models' files by name."""
    return dict(sorted((path.stem, path) for path in _BUNDLED.glob("*.safetensors")))


def load_model(source: PathLike, features: Features | None = None) -> Model:
    """Loads a bundled model by its name, or by its path a model file, a work folder or a `.mat`.

    A file holds no code, so features of your own come from `features`, and get the file's weights.
    """
    model = read_model(source)
    with naming(source):
        if features is not None:
            supplied = fitted(as_features(features), model.features)
            return dataclasses.replace(model, features=supplied)
        if isinstance(model.features, Given) and model.features.name != Given.name:
            raise InputError(
                f"its {model.features.name!r} features are not in this dpmjax, and a file holds no "
                "code: in Python, supply them with load_model(path, features=...)"
            )
    return model


def read_model(source: PathLike) -> Model:
    """Is `load_model` with a stand-in for others' features: enough to draw or save a model."""
    bundled = bundled_models()
    path = as_path(source, "a model, its name or its path")
    if isinstance(source, str) and source in bundled:
        if (path / MODEL_FILE).is_file():
            say(f"{source} is the bundled model; for the work folder of that name, give ./{source}")
        path = bundled[source]
    with naming(source):
        if path.is_dir() and not (path := path / MODEL_FILE).is_file():
            raise InputError(f"it is a folder with no {MODEL_FILE}: has its training finished?")
        if not path.is_file():
            raise InputError(f"no such model file, and not one of {', '.join(bundled)}")
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise InputError(_TOO_LARGE)
        if path.suffix.lower() == ".xml":
            raise InputError("OpenCV's XML is not read: use voc-release5's .mat file of the model")
        if path.suffix.lower() == ".mat":
            return decode(*encode(read_release5(path)))
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if "dpmjax" not in (metadata := file.metadata() or {}):
                    raise InputError("a safetensors file, but not a dpmjax model")
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            model = decode(json.loads(metadata["dpmjax"]), arrays)
            require(metadata["sha256"] == _checksum(metadata["dpmjax"], arrays), "checksum")
            return model
        except safetensors.SafetensorError as error:
            raise InputError(f"not a safetensors file, or a damaged one ({error})") from error
        except (KeyError, TypeError, OverflowError, json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"the model's description is damaged ({error!r})") from error


def as_model(model: ModelLike) -> Model:
    """Returns a model as it is, or loads one by its name or path."""
    return model if isinstance(model, Model) else load_model(model)


def save_model(model: ModelLike, path: PathLike) -> None:
    """Writes a model file. It replaces only another model, and only once the new one is whole."""
    target = as_path(path, "the path to save the model at")
    with naming(path):
        if target.suffix.lower() == ".mat":
            raise InputError("a model is saved as safetensors, so its name may not end in .mat")
        existing = target.resolve()
        if existing.is_file() and existing.stat().st_size and not is_model_file(existing):
            raise InputError("it exists and is not a dpmjax model, so it is left alone")
        content = model_bytes(model if isinstance(model, Model) else read_model(model))
    write_file(path, content)


def model_bytes(model: Model) -> bytes:
    """Returns the content of a model's file."""
    model.check()
    text, arrays = _flattened(model)
    decode(json.loads(text), arrays)  # Never write what could not be read back.
    content = safetensors.numpy.save(arrays, {"dpmjax": text, "sha256": _checksum(text, arrays)})
    if len(content) > MAX_MODEL_BYTES:
        raise InputError(_TOO_LARGE)
    return content


def model_digest(model: Model) -> str:
    """Identifies a model by all that it holds."""
    return _checksum(*_flattened(model))


def is_model_file(path: Path) -> bool:
    """Tells whether dpmjax saved a file as a model, of whichever version."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return "dpmjax" in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def _flattened(model: Model) -> tuple[str, dict[str, np.ndarray]]:
    description, arrays = encode(model)
    return json.dumps(description, default=lambda number: number.item()), arrays


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    content = b"".join(arrays[name].tobytes() for name in sorted(arrays))
    return hashlib.sha256(text.encode() + content).hexdigest()
