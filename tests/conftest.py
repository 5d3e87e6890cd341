import os
from pathlib import Path

import hypothesis
import jax
import pytest
from PIL import Image

import dpmjax
from dpmjax._runtime import compilation
from dpmjax._runtime.program_cache import keep_programs_in
from dpmjax.cli.main import main
from tests import synthetic

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference outputs. In CI it must be there."""
    folder = Path(os.environ.get("DPMJAX_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        leave = pytest.fail if os.environ.get("DPMJAX_REQUIRE_DATA") else pytest.skip
        leave(f"needs the real data sets in {folder}, or in $DPMJAX_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps compiled programs out of the user's home, in one folder for all workers of a run."""
    base = tmp_path_factory.getbasetemp()
    home = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    jax.config.update("jax_compilation_cache_dir", str(home / "dpmjax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with pytest.MonkeyPatch.context() as patch:
        # Downloaded weights stay where they are, and the two workers share them.
        hub = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(hub)))
        patch.setenv("XDG_CACHE_HOME", str(home))
        yield


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    """Frees the programs that tests compile with `jax.jit`, which the library cannot bound."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def no_kept_programs():
    """Undoes a test's turning on of the cache of programs, which would hide later traces."""
    yield
    keep_programs_in(None)


@pytest.fixture(scope="module")
def quick_compiles():
    """Halves the time to compile, for programs of a test's own that run on tiny inputs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(compilation._CPU_OPTIONS, "xla_backend_optimization_level", 0)
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def photo(tmp_path):
    """A face, in the folder "photos"."""
    (tmp_path / "photos").mkdir()
    Image.fromarray(dpmjax.sample_image("astronaut")[:256, 100:356]).save(tmp_path / "photos/a.png")
    return tmp_path / "photos/a.png"


@pytest.fixture(scope="session")
def release5(shared):
    """Returns the path of a voc-release5 model, given its class."""
    return lambda name: next((shared / "release5/models").glob(f"*[A7]/{name}_final.mat"))


@pytest.fixture(scope="session")
def camera():
    return dpmjax.sample_image("camera")


@pytest.fixture(scope="session")
def person():
    return dpmjax.load_model("person-cf")


@pytest.fixture(scope="session")
def devkit(tmp_path_factory):
    """A small drawn data set in VOC's layout, with the class "flag"."""
    return synthetic.write_devkit(tmp_path_factory.mktemp("VOC2099"))


@pytest.fixture(scope="session")
def data(devkit):
    return dpmjax.load_dataset(devkit, "train")


@pytest.fixture(scope="session")
def unseen(devkit):
    return dpmjax.load_dataset(devkit, "val")
