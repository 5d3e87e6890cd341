"""The state of a training run between two rounds, as a NumPy archive. Reading it runs no code."""

import zipfile
from pathlib import Path

import numpy as np

from dpmjax.errors import InputError
from dpmjax.io.files import naming, replacing

CHECKPOINT_VERSION = 1

State = dict[str, np.ndarray]


def save_checkpoint(state: State, path: Path) -> None:
    """Streams the arrays to disk, since the cache of examples is too large to copy."""
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, version=CHECKPOINT_VERSION, **state)


def load_checkpoint(path: Path) -> State:
    """Reads what `save_checkpoint` wrote. The archive's own checksums catch damage."""
    with naming(path):
        try:
            with np.load(path, allow_pickle=False) as archive:
                if archive["version"] > CHECKPOINT_VERSION:
                    raise InputError("a newer dpmjax wrote this checkpoint: upgrade to resume it")
                return {name: archive[name] for name in archive.files if name != "version"}
        except InputError:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise InputError("the checkpoint is damaged: delete it to start again") from error
