"""The user's cache folder: compiled programs, and the results of runs that were stopped."""

import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import PIL

from dpmjax._runtime.devices import current_device
from dpmjax._runtime.packing import pack, unpack
from dpmjax._runtime.program_cache import keep_programs_in, source_digest
from dpmjax.detection.detector import Detector
from dpmjax.detection.files import Journal
from dpmjax.errors import InputError
from dpmjax.io.files import write_file

MAX_CACHE_BYTES = 512 * 2**20
_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '([\w-]+)'"


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keeps compiled programs between runs, up to a limit, and replaces those that are damaged."""
    folder = _private_folder()
    if folder and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if jax.config.values["jax_enable_compilation_cache"]:
            keep_programs_in(folder)
    show = warnings.showwarning

    def heal(message: Warning | str, *where: Any, **more: Any) -> None:
        # JAX only warns of a cut-off entry. It then compiles, and writes the entry if it is gone.
        if not (failure := re.match(_FAILURE, str(message))):
            show(message, *where, **more)
        elif failure[1] == "reading":
            for entry in Path(jax.config.values["jax_compilation_cache_dir"]).glob(
                f"{failure[2]}-*"
            ):
                with contextlib.suppress(OSError):
                    entry.unlink()

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", _FAILURE)
            warnings.showwarning = heal
            yield
    finally:
        if folder:
            _trim(folder)


@contextlib.contextmanager
def journal_for(detector: Detector, paths: Sequence[str]) -> Iterator[Journal]:
    """Keeps what a detector has found at some paths until a run ends well, so that it can go on."""
    # Other decoders, compilers and devices round differently.
    machine = source_digest(), PIL.__version__, jax.__version__, current_device().device_kind
    run = machine, detector.identity(), list(map(os.path.abspath, paths))
    key = hashlib.sha256(ascii(run).encode()).hexdigest()
    folder, journal = _private_folder(), Journal()
    if folder is None:
        yield journal
        return
    path = folder / f"{key}.journal"
    with contextlib.suppress(OSError, InputError):
        journal.earlier = unpack(path.read_bytes())
    try:
        yield journal
    except BaseException:
        with contextlib.suppress(InputError):
            if journal.new:
                write_file(path, pack(journal.earlier | journal.new))
        raise
    path.unlink(missing_ok=True)


def _private_folder() -> Path | None:
    """Returns the folder, if it can be made. Only its owner may write it, since it holds code."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpmjax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except (OSError, RuntimeError):
        return None
    return folder


def _trim(folder: Path) -> None:
    """Deletes the files that have gone unused for longest, until the rest are within the limit."""
    with contextlib.suppress(OSError):  # Another run may be doing the same.
        files = [(path.stat(), path) for path in folder.iterdir() if path.is_file()]
        excess = sum(status.st_size for status, _ in files) - MAX_CACHE_BYTES
        for status, path in sorted(files, key=lambda f: max(f[0].st_atime, f[0].st_mtime)):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= status.st_size
