"""Finds a network's published weights: in the user's folder, or else on Hugging Face."""

__lazy_modules__ = ["huggingface_hub"]

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import safetensors.numpy

from dpmjax.errors import InputError
from dpmjax.notes import say

_FILE = "model.safetensors"
_folder = os.environ.get("DPMJAX_WEIGHTS") or None


def use_weights(folder: str | os.PathLike | None) -> None:
    """Takes networks' weights from a folder or a file from now on, and downloads none.

    None goes back to Hugging Face. The default is the variable DPMJAX_WEIGHTS.
    """
    global _folder
    _folder = os.fspath(folder) if folder else None


def weights_folder() -> str | None:
    """Returns what `use_weights` was given."""
    return _folder


class Pretrained(NamedTuple):
    """One file of weights on Hugging Face, with its size in bytes and its hash."""

    repository: str
    revision: str
    size: int
    sha256: str

    @property
    def source(self) -> str:
        """Names the weights in a model file."""
        return f"{self.repository}@{self.revision} sha256:{self.sha256}"

    def load(self) -> dict[str, np.ndarray]:
        """Returns the arrays, once the hash is checked."""
        paths = self._in_folder(Path(_folder).expanduser()) if _folder else [self._downloaded()]
        for path in paths:
            try:
                content = path.read_bytes() if path.stat().st_size == self.size else b""
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from error
            if hashlib.sha256(content).hexdigest() == self.sha256:
                return safetensors.numpy.load(content)
        if not _folder:
            raise InputError(
                f"{paths[0].resolve()}: these weights of {self.repository} are damaged; delete "
                "the file, and they are downloaded again"
            )
        found = "are other weights, or damaged ones" if paths else "is no .safetensors file"
        raise InputError(
            f"{_folder}: there {found}, and those of {self.repository} are needed (SHA-256 "
            f"{self.sha256[:12]}): download {self._address} into that folder"
        )

    @property
    def _address(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{_FILE}"

    @staticmethod
    def _in_folder(folder: Path) -> list[Path]:
        return [folder] if folder.is_file() else sorted(folder.rglob("*.safetensors"))

    def _downloaded(self) -> Path:
        known = huggingface_hub.try_to_load_from_cache(self.repository, _FILE, None, self.revision)
        if isinstance(known, str):
            return Path(known)
        say(f"downloading {self.repository} from Hugging Face, once: {self.size / 1e6:.0f} MB")
        try:
            path = huggingface_hub.hf_hub_download(
                self.repository, _FILE, revision=self.revision, token=False
            )
        except Exception as error:  # Its transports have no common class of errors.
            raise InputError(
                f"cannot download {self.repository} ({type(error).__name__}): connect to the "
                f"internet, or fetch {self._address} elsewhere and name its folder with "
                "--weights or DPMJAX_WEIGHTS"
            ) from error
        return Path(path)
