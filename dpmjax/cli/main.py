"""Object detection with deformable part models.

Usage: dpmjax COMMAND [flags]

  demo       Find a face in a bundled photo
  detect     Find objects in image files or folders
  inspect    Say what is read from labelled photos, and what is left out
  train      Train a detector from labelled photos
  evaluate   Measure AP and miss rate
  calibrate  Learn a model's cascade thresholds and default method
  convert    Import a voc-release5 model
  show       Draw a model's filters and springs

`dpmjax COMMAND --help` lists a command's flags.
"""

import importlib
import sys
from collections.abc import Sequence

from dpmjax import __version__
from dpmjax.cli.command import Command, complain, run

COMMANDS = ("demo", "detect", "inspect", "train", "evaluate", "calibrate", "convert", "show")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("--help", "-h", "help", "--version"):
        print(f"dpmjax {__version__}" if name == "--version" else __doc__.strip())
        return 0
    if name not in COMMANDS:
        complain(f"unknown command {name!r}; choose from {', '.join(COMMANDS)}")
        return 1
    # Importing only this command spares `detect` the start-up time of optax and matplotlib.
    module = importlib.import_module(f"dpmjax.cli.{name}")
    return run(module.main, Command(module.__doc__, arguments))
