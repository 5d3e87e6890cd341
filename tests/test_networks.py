"""The pretrained networks, and how their weights are found."""

import re
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest

import dpmjax
from dpmjax import InputError
from dpmjax.features import FEATURES
from dpmjax.features.networks import pretrained
from dpmjax.features.networks.network import map_grid
from dpmjax.features.networks.resnet import stages

DINOV2, RESNET = FEATURES["dinov2"], FEATURES["resnet18"]
GRID = 9, 12


@pytest.fixture(scope="module")
def reference():
    """Every eighth number that transformers and timm give, from benchmarks/networks.py."""
    return np.load(Path(__file__).with_name("network_outputs.npz"))


@pytest.fixture
def folder(tmp_path):
    """An empty folder, in which weights are sought."""
    (tmp_path / "weights").mkdir()
    before = pretrained.weights_folder()
    dpmjax.use_weights(tmp_path / "weights")
    yield tmp_path / "weights"
    dpmjax.use_weights(before)


def test_dinov2_gives_what_transformers_does(reference):
    found = DINOV2.activations(dpmjax.sample_image("astronaut"), GRID)
    assert found.shape == (*GRID, 384)
    np.testing.assert_allclose(np.ravel(found)[::8], reference["dinov2"], atol=2e-3)


def test_resnet18_gives_what_timm_does(reference):
    pixels = RESNET.resized(dpmjax.sample_image("astronaut"), GRID) / np.float32(255)
    pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    found = np.concatenate(jax.jit(stages)(RESNET.frozen(), pixels)[-2:], axis=None)
    np.testing.assert_allclose(found[::8], reference["resnet18"], atol=2e-3)


@pytest.mark.parametrize("network", [DINOV2, RESNET], ids=lambda each: each.name)
def test_a_cell_sees_what_lies_under_it(network):
    side = network.stride
    blank = np.full((GRID[0] * side, GRID[1] * side, 3), 120, np.uint8)
    marked = blank.copy()
    marked[3 * side : 6 * side, 6 * side : 9 * side] = np.random.default_rng(0).integers(
        0, 256, (3 * side, 3 * side, 3)
    )
    change = np.sum((network.activations(marked, GRID) - network.activations(blank, GRID)) ** 2, -1)
    strongest = np.argwhere(change >= np.sort(change, axis=None)[-9])
    np.testing.assert_allclose(strongest.mean(axis=0), (4, 7), atol=0.5)


@pytest.mark.parametrize("network", [DINOV2, RESNET], ids=lambda each: each.name)
def test_a_mirrored_photo_gives_much_the_same_map_mirrored(network):
    photo = dpmjax.sample_image("astronaut")
    plain, flipped = (np.asarray(network.activations(e, GRID)) for e in (photo, photo[:, ::-1]))
    plain, flipped = (each - each.mean(axis=(0, 1)) for each in (plain, flipped))
    assert np.vdot(plain, flipped[:, ::-1]) > 0.6 * np.linalg.norm(plain) * np.linalg.norm(flipped)


def test_jax_resizes_as_pillow_does():
    photo = dpmjax.sample_image("astronaut")[:200, :120]
    difference = abs(DINOV2.resized(jax.numpy.asarray(photo), GRID) - DINOV2.resized(photo, GRID))
    assert difference.max() <= 1 and difference.mean() < 0.002


def test_few_grids_serve_all_photos():
    shapes = [(height, 1000) for height in range(400, 2500, 7)]
    grids = [map_grid(shape, 972) for shape in shapes]
    stretches = [g[1] / g[0] * shape[0] / shape[1] for g, shape in zip(grids, shapes, strict=True)]
    assert len(set(grids)) <= 7 and min(stretches) > 0.83 and max(stretches) < 1.2
    assert map_grid((480, 640), 972) == (27, 36) and min(map_grid((1, 30000), 64)) >= 3


def test_a_callers_program_takes_the_weights_as_arguments():
    model, image = dpmjax.load_model("voc").split()[0], np.zeros((60, 80, 3), np.uint8)
    program = jax.jit(lambda image: model.features.feature_map(image).cells).lower(image)
    assert len(program.as_text()) < 2 * 10**6


def test_weights_come_from_a_folder_under_any_name(folder, monkeypatch):
    source = RESNET.pretrained
    path = huggingface_hub.hf_hub_download(
        source.repository, "model.safetensors", revision=source.revision
    )
    monkeypatch.delattr(pretrained.Pretrained, "_downloaded")
    with pytest.raises(InputError, match=r"no \.safetensors file.*https://huggingface.co/timm/"):
        source.load()
    (folder / "a.safetensors").write_bytes(bytes(source.size))
    with pytest.raises(InputError, match=f"other weights.*{source.sha256[:12]}"):
        source.load()
    (folder / "inner").mkdir()
    (folder / "inner/resnet.safetensors").symlink_to(path)
    assert source.load()["conv1.weight"].shape == (64, 3, 7, 7)


def test_a_failed_download_is_one_message_that_says_what_to_do(monkeypatch, capsys):
    def fail(*_, **options):
        assert options["token"] is False and len(options["revision"]) == 40
        raise OSError("no route")

    monkeypatch.setattr(pretrained, "_folder", None)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(InputError, match=r"cannot download.*model\.safetensors.*--weights"):
        DINOV2.pretrained.load()
    assert "88 MB" in capsys.readouterr().err


def test_the_wrong_weights_stop_a_command_once(cli, photo, folder):
    (photo.parent / "b.png").write_bytes(photo.read_bytes())
    dpmjax.use_weights(None)
    status, out, err = cli("detect", photo.parent, "--model=voc", f"--weights={folder}")
    assert status == 1 and not out and len(re.findall("dinov2-small are needed", err)) == 1
    assert pretrained.weights_folder() is None


def test_finding_nothing_suggests_no_size_that_would_be_refused(cli, photo):
    status, _, err = cli("detect", photo, "--model=voc", "--threshold=9")
    assert status == 0 and "nothing was found" in err and "--min_size=" not in err


def test_the_bundled_model_finds_the_astronaut_and_holds_no_network():
    model, image = dpmjax.load_model("voc"), dpmjax.sample_image("astronaut")
    assert len(model.labels) == 20 and DINOV2.pretrained.sha256 in model.features.source
    assert sum(each.size for each in jax.tree.leaves(model)) < 10**6
    found, [sizes] = dpmjax.detect(model, image), dpmjax.Detector(model).sizes_sought()
    assert sizes.startswith("aeroplane, bicycle, ") and "7% of a 4:3 photo's height" in sizes
    assert found.labels[0] == "person" and found.probabilities[0] > 0.5
    np.testing.assert_allclose(found.boxes[0], (20, 15, 365, 512), atol=50)


def test_the_bundled_model_is_accurate(shared):
    photos = dpmjax.load_dataset(shared / "VOC2007", "val")
    photos = photos.with_photos(p for p in photos.photos if len(p.clear_boxes("horse"))).spread(8)
    assert dpmjax.evaluate("voc", photos, label="horse", threshold=-1).ap > 0.75
