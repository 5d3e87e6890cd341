"""Groups of flags that several commands take."""

from collections.abc import Sequence
from typing import cast

from absl import flags

from dpmjax._runtime.devices import chosen_kernels, use_kernels
from dpmjax._runtime.hosts import JOINING_SECONDS, join_hosts
from dpmjax.cli.command import Command
from dpmjax.detection.settings import Options
from dpmjax.errors import InputError
from dpmjax.features.networks.pretrained import use_weights, weights_folder
from dpmjax.io.dataset import Dataset
from dpmjax.io.layouts import FORMATS, load_dataset
from dpmjax.notes import say
from dpmjax.search.methods import METHOD_NAMES

MODEL_HELP = (
    "A bundled model's name, a work folder, a .safetensors file or a voc-release5 .mat file."
)


def declare_options(command: Command, models: list[str], threshold_default: str) -> None:
    """Declares the models and the options of detection."""
    flag = command.flag
    flag(flags.DEFINE_list, "model", models, f"{MODEL_HELP} Commas join several.")
    flag(flags.DEFINE_enum, "method", None, METHOD_NAMES, "The search. Default: the model's.")
    flag(
        flags.DEFINE_float, "threshold", None, f"The score to exceed. Default: {threshold_default}."
    )
    flag(
        flags.DEFINE_integer,
        "top_k",
        None,
        "At most this many detections for each image and class. cf-exact rescores this many "
        "hypotheses, or else 100.",
    )
    flag(
        flags.DEFINE_integer,
        "levels_per_octave",
        None,
        "Scales for each doubling of size. Default: the model's.",
    )
    flag(
        flags.DEFINE_float,
        "min_size",
        None,
        "The height in pixels of the smallest object sought. Default: the model's, which "
        "`dpmjax show` prints.",
    )
    flag(flags.DEFINE_float, "max_size", None, "The height in pixels of the largest object sought.")
    flag(
        flags.DEFINE_float,
        "error_probability",
        None,
        "The chance p_e that a bound fails. A larger one is faster and misses more; inf uses the "
        "raw lookups. Default: 0.05 for dtbb-bounds, else 0.01.",
    )
    flag(
        flags.DEFINE_bool,
        "box_regression",
        True,
        "Refine boxes from the parts and by voting, where the model can. "
        "--nobox_regression turns it off.",
    )
    declare_kernels(command)
    declare_weights(command)


def declare_weights(command: Command) -> None:
    """Declares the folder of networks' weights, which holds once parsed."""
    about = "A folder that has a pretrained network's weights. Default: download them once."
    command.flag(flags.DEFINE_string, "weights", None, about)

    def choose() -> None:
        command.contexts.callback(use_weights, weights_folder())
        use_weights(command.flags.weights or weights_folder())

    command.once_parsed.append(choose)


def declare_kernels(command: Command) -> None:
    """Declares the choice of kernels, which holds once parsed."""
    about = "Run an accelerator's kernels or a CPU's, on any device. Default: the device's own."
    command.flag(flags.DEFINE_enum, "kernels", None, ["dense", "cpu"], about)

    def choose() -> None:
        command.contexts.enter_context(use_kernels(command.flags.kernels or chosen_kernels()))

    command.once_parsed.append(choose)


def options(command: Command) -> Options:
    """Returns the options of detection as they were given."""
    return cast(Options, {name: command.flags[name].value for name in Options.__annotations__})


def declare_data(command: Command, splits: Sequence[str]) -> None:
    """Declares the flags that name a data set."""
    flag = command.flag
    flag(
        flags.DEFINE_string,
        "data",
        None,
        f"A folder or file of labels: {FORMATS}.",
    )
    flag(flags.DEFINE_string, "split", None, f"The split. Default: {', or else '.join(splits)}.")
    flag(flags.DEFINE_string, "images", None, "The photos' folder, if the layout does not say.")
    flag(
        flags.DEFINE_bool,
        "ignore_exif",
        False,
        "The labelling tool showed photos as they are stored, and not turned by their EXIF tag.",
    )


def dataset(command: Command, splits: Sequence[str], *, quiet: bool = False) -> Dataset:
    """Loads the data set that the flags name, and prints its notes."""
    given = command.flags
    data = load_dataset(
        given.data, given.split, images=given.images, prefer=splits, ignore_exif=given.ignore_exif
    )
    if not quiet:
        say(*data.notes)
    return data


def declare_hosts(command: Command) -> None:
    """Declares the flags that spread a command over several hosts, which it joins once parsed."""
    flag = command.flag
    flag(
        flags.DEFINE_string,
        "coordinator",
        None,
        "To share the photos between hosts, run the same command on each with the HOST:PORT of the "
        "first. On Slurm and Cloud TPU, `auto` is enough.",
    )
    flag(flags.DEFINE_integer, "num_processes", None, "With --coordinator, how many there are.", 1)
    flag(flags.DEFINE_integer, "process_id", None, "With --coordinator, this one's number.", 0)
    flag(
        flags.DEFINE_float,
        "join_timeout",
        JOINING_SECONDS,
        "Seconds to wait for the others.",
        0,
        1e6,
    )
    flag(flags.DEFINE_bool, "share_devices", False, "Solve the SVM on the devices of all hosts.")
    command.once_parsed.append(lambda: _join(command))


def _join(command: Command) -> None:
    """Joins the hosts that the flags name, if any."""
    given = command.flags
    if given.coordinator:
        coordinator = None if given.coordinator == "auto" else given.coordinator
        job = coordinator, given.num_processes, given.process_id
        join_hosts(*job, timeout=given.join_timeout, share_devices=given.share_devices)
    elif given.num_processes is not None or given.process_id is not None or given.share_devices:
        raise InputError("--share_devices, --num_processes and --process_id need --coordinator")
