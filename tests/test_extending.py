"""New features and a new search, from outside the package, and the second built-in features."""

import dataclasses
import inspect

import jax.numpy as jnp
import numpy as np
import pytest

import dpmjax
from dpmjax import InputError, Model, TrainConfig
from dpmjax.learning import Task, trainer
from dpmjax.learning.codebook import principal_axes
from dpmjax.learning.vectors import HierarchyLayout
from dpmjax.learning.workdir import train_in
from dpmjax.search import METHODS, Descent
from tests.test_training import SMALL

QUICK = dataclasses.replace(SMALL, depth=2, rounds=1, c=0.02, box_regression=False)
STAR = dataclasses.replace(QUICK, family="star", parts=2, root_rounds=0, latent_folds=1)


class Contrasts(dpmjax.Features):
    """How near to white a cell is, and how much it changes in three directions."""

    name = "contrasts"
    channels = 4
    reach = 1

    def __init__(self, gain=2.0):
        self.gain = gain

    def cells(self, image, cell_size):
        grey = image.mean(axis=-1) / 255
        changes = [abs(grey - jnp.roll(grey, step, (0, 1))) for step in [(1, 0), (0, 1), (1, 1)]]
        pixels = jnp.stack([grey**4, *(self.gain * each for each in changes)], axis=-1)
        rows, columns = (side // cell_size for side in grey.shape)
        return pixels.reshape(rows, cell_size, columns, cell_size, -1).mean(axis=(1, 3))


@dataclasses.dataclass(frozen=True)
class Beam(dpmjax.Method):
    """Coarse to fine, but only the best `width` hypotheses go on to each finer depth."""

    width: int = 64
    name = "beam"

    def search(self, component, pyramid, roots, query):
        descent = Descent.with_filters(component, pyramid, roots)
        found = descent.step(0, descent.all_tiles, descent.start())
        for depth in range(1, component.geometry.depth):
            least = jnp.sort(found.scores)[-min(self.width, len(found))]
            found = descent.step(depth, (found.scores >= least) & (found.scores > -jnp.inf), found)
        return found


@pytest.mark.parametrize("extension", [Contrasts, Beam])
def test_an_extension_takes_under_forty_lines(extension):
    assert len(inspect.getsourcelines(extension)[0]) < 40


def test_own_features_and_an_own_search_train_resume_save_load_and_detect(
    data, unseen, tmp_path, monkeypatch, capsys
):
    # So few channels need more cells, and more mining.
    config = dataclasses.replace(QUICK, root_rows=5, root_columns=5, c=0.05, mining_steps=4)
    config = dataclasses.replace(config, features=Contrasts(), inference=Beam())
    methods, searcher = set(), Task.searcher

    def watched(*arguments):
        methods.add((made := searcher(*arguments)).settings.method)
        return made

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Task, "searcher", watched)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "update_positives", stop)
        train_in(tmp_path, data, "flag", config)
    for name, other in [("features", Contrasts(3.0)), ("features", "hog"), ("inference", Beam(9))]:
        with pytest.raises(InputError, match=f"different {name}"):
            train_in(tmp_path, data, "flag", dataclasses.replace(config, **{name: other}))
    train_in(tmp_path, data, "flag", dataclasses.replace(config, features=Contrasts()))
    said = capsys.readouterr().err
    assert "resuming after round 0" in said and "nothing is mirrored" in said
    assert methods == {Beam()} and train_in(tmp_path, data, "flag", config).channels == 4

    with pytest.raises(InputError, match="supply them"):
        dpmjax.load_model(tmp_path / "model.safetensors")
    model = dpmjax.load_model(tmp_path / "model.safetensors", features=Contrasts())
    assert model.method == "cf" and not model.mirror and model.codebook.shape == (256, 4)
    beam, cf = (dpmjax.evaluate(model, unseen, method=each).classes[0] for each in (Beam(), "cf"))
    assert min(beam.curve.ap, cf.curve.ap) > 0.75 and beam.work < cf.work


@pytest.mark.parametrize("channels", [1, 4, 9])
def test_the_pca_takes_any_channels_and_keeps_the_outside_cell(channels):
    random = np.random.default_rng(0)
    outside = random.normal(size=channels)
    axes = principal_axes(random.random((50, channels)), outside)
    np.testing.assert_allclose(axes.T @ axes, np.diag(np.arange(6) < channels), atol=1e-5)
    np.testing.assert_allclose(axes @ axes.T @ outside, outside, atol=1e-4)


def test_features_that_the_cache_cannot_hold_are_refused():
    layout = HierarchyLayout((dpmjax.Geometry((1, 1), depth=1),), "none", Contrasts())
    pyramid = dpmjax.pyramid_from_levels({0: np.full((3, 3, 4), 1e6)})
    with pytest.raises(InputError, match="contrasts features must be finite"):
        layout.vectors(pyramid, 0, np.zeros(1, int), np.ones((1, 1, 2), int))


@pytest.fixture(scope="module", params=[QUICK, STAR], ids=["hierarchy", "star"])
def coloured(request, data):
    return dpmjax.train(data, "flag", request.param, features="hog-colour", quiet=True)


def test_hog_colour_runs_with_every_method(coloured, unseen, tmp_path):
    dpmjax.save_model(coloured, path := tmp_path / "flag.safetensors")
    assert coloured.features.name == "hog-colour" and coloured.codebook.shape == (256, 40)
    for method in METHODS[coloured.family]:
        assert dpmjax.evaluate(path, unseen, method=method, threshold=-0.9).ap > 0.8, method


def test_each_class_is_calibrated_with_the_models_features(coloured, unseen):
    bare = dataclasses.replace(coloured, cascade=None, logistic=None, method="exact")
    both = Model.joined([bare, dataclasses.replace(bare, label="other")])
    few = unseen.spread(4)
    flag, other = dpmjax.calibrate(both, few, quiet=True).split()
    assert flag.cascade and other.cascade and flag.logistic is not None and other.logistic is None
    with pytest.raises(InputError, match="one class"):
        dpmjax.calibrate(both, few, label="flag")


@pytest.mark.parametrize("flag", ["--features", "--config.features"])
def test_the_command_takes_features_by_either_flag(cli, devkit, monkeypatch, flag):
    given = []
    monkeypatch.setattr("dpmjax.cli.train.train_in", lambda *all: given.append(all[3]))
    command = "train", f"--data={devkit}", "--label=flag", "--workdir=run"
    assert cli(*command, f"{flag}=hog-colour")[0] == 0
    assert given == [TrainConfig(features="hog-colour")]
    status, _, said = cli(*command, f"{flag}=sift")
    assert status == 1 and "one of hog, hog-colour" in said
