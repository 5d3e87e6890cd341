"""What training chooses when it is told nothing, and several classes on HOG."""

import dataclasses
import json
import shlex

import numpy as np
import pytest
from PIL import Image

import dpmjax
from dpmjax import Dataset, InputError, Labelled, Photo, TrainConfig
from dpmjax._runtime import memo
from dpmjax.cli.config_flag import load_config
from dpmjax.detection import scan
from dpmjax.learning import Task, choices, classes, earlier, trainer
from dpmjax.learning.workdir import train_in
from tests import synthetic
from tests.test_docs import ROOT
from tests.test_training import SMALL
from tests.tiny import fruit


def flags(folder, count, faces_left):
    box, photos = (60, 40, 132, 130), []
    for number in range(count):
        image = synthetic.scene(number, [(box, faces_left(number))]).convert("L")
        image.save(path := folder / f"{number}.png")
        photos.append(Photo(path, (Labelled(box, "flag"),)))
    return Dataset(tuple(photos))


def test_colour_is_chosen_where_it_tells_and_photos_are_enough(tmp_path):
    def features(data):
        return choices.with_features(data, ["plum"], TrainConfig()).features

    data = fruit(tmp_path, 14)
    assert features(data) == "hog-colour" and features(data.spread(5)) == "hog"
    for photo in data.photos:
        Image.open(photo.path).convert("L").save(photo.path)
    assert features(data) == "hog"


def test_objects_that_face_one_way_are_not_mirrored(tmp_path):
    def mirror(data, label):
        return choices.chosen(data, label, TrainConfig(features="hog")).mirror

    assert mirror(flags(tmp_path, 14, lambda _: True), "flag") == "none"
    assert mirror(flags(tmp_path, 14, lambda number: number % 2), "flag") != "none"
    assert mirror(fruit(tmp_path, 14), "plum") == "symmetric"


def test_many_boxes_make_a_star(shared):
    cars = dpmjax.load_dataset(shared / "VOC2007", "train")
    many, few = (
        choices.chosen(each, "car", TrainConfig(features="hog")) for each in (cars, cars.spread(20))
    )
    assert (many.family, many.rounds, many.recipe.mirror) == ("star", 5, "latent")
    assert few.family == "hierarchy"


@pytest.mark.parametrize(("zoom", "least"), [(1, None), (2, None), (8, 360)])
def test_only_large_objects_get_a_min_size_so_it_never_enlarges(tmp_path, zoom, least):
    data = flags(tmp_path, 13, lambda _: True)
    for photo in data.photos:
        Image.open(photo.path).resize((240 * zoom, 176 * zoom)).save(photo.path)
    box = Labelled(tuple(zoom * side for side in data.photos[0].objects[0].box), "flag")
    data = data.with_photos(Photo(photo.path, (box,) * 4) for photo in data.photos)
    config = choices.chosen(data, "flag", TrainConfig(features="hog"))
    assert (config.family, config.rounds, config.min_size) == ("hierarchy", 2, least)


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({}, None),
        ({"method": "exact", "components": 2}, None),
        *(({name: 3}, "hierarchy") for name in ("depth", "window", "root_block")),
        ({"links": "lateral"}, "hierarchy"),
        ({"inference": "cf"}, "hierarchy"),
        ({"method": "cf-cascade"}, "hierarchy"),
        ({"parts": 8}, "star"),
        ({"root_rounds": 0}, "star"),
        ({"members": 2, "root_rows": 5, "root_columns": 5}, "star"),
        ({"method": "dtbb"}, "star"),
        ({"family": "star", "depth": 2}, "star"),
    ],
)
def test_a_familys_own_field_selects_it(fields, family):
    TrainConfig(**fields).check()
    assert TrainConfig(**fields).implied_family() == family


def test_fields_of_both_families_are_refused():
    with pytest.raises(InputError, match=r"config\.depth is a hierarchy's and config\.parts"):
        TrainConfig(depth=2, parts=4).check()


def test_every_config_file_names_its_family_and_features():
    configs = list(map(load_config, ROOT.glob("configs/*.py")))
    assert len(configs) >= 7 and all(each.family and each.features for each in configs)


def test_a_resumed_run_keeps_its_choices(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    data = fruit(tmp_path / "photos", 14)
    config = TrainConfig(rounds=1, mining_steps=1, mining_batch=100, cache_size=200)
    config = dataclasses.replace(config, max_enlargement=1, levels_per_octave=2, max_root_cells=9)
    monkeypatch.setattr(trainer, "update_positives", stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_in(tmp_path / "run", data, "plum", config)
        made = json.loads((tmp_path / "run/settings.json").read_text())["choices"]
        assert made == {"family": "hierarchy", "mirror": "symmetric", "features": "hog-colour"}
        monkeypatch.setattr(choices, "thumbnails", None)


def test_a_poor_result_ends_with_a_command_that_the_shell_reads_back(data, person, tmp_path):
    def said(ap):
        return classes.advice(
            classes.Trained(person, ap), data, ["a b", "c;d"], tmp_path / "my run"
        )

    assert said(0.9) == said(None) == [] and "0.39 is poor" in said(0.39)[0]
    assert shlex.split(said(0.39)[0].partition("MB: ")[2]) == [
        *("dpmjax", "train", f"--data={data.origin.path}", "--split=train", "--label=a b,c;d"),
        *(f"--workdir={tmp_path}/my run-dinov2", "--features=dinov2"),
    ]


def test_classes_whose_boxes_coincide_are_no_rivals(person, tmp_path):
    boxes = {"rider": (0, 0, 50, 90), "horse": (0, 10, 50, 95), "cow": (60, 0, 99, 40)}
    photo = Photo(tmp_path / "a.png", tuple(Labelled(box, name) for name, box in boxes.items()))
    trained = classes.train_classes(
        Dataset((photo,) * 3),
        list(boxes),
        lambda name: classes.Trained(person.replace(label=name)),
        None,
    )
    assert [each.rivals for each in trained.model.classes] == [
        ("cow",),
        ("cow",),
        ("rider", "horse"),
    ]


def test_kept_levels_change_nothing_and_stay_within_their_room(camera, monkeypatch):
    built, build = [], scan.cells_of
    monkeypatch.setattr(scan, "cells_of", lambda *all: built.append(1) or build(*all))

    def scores(**options):
        return dpmjax.detect("person-cf", camera, method="cf", threshold=-1.5, **options).scores

    wanted, large = scores(), scores(min_size=200)
    with memo.keeping(2**30):
        scores()
        built.clear()
        np.testing.assert_equal([scores(), scores(min_size=200)], [wanted, large])
        assert len(wanted) and not built
    with memo.keeping(10**6):
        np.testing.assert_equal([scores(), scores()], [wanted, wanted])
        assert built and 0 < sum(size for _, size in memo._memo.held.values()) <= 10**6


@pytest.mark.parametrize(
    ("name", "mirror", "count"),
    [
        ("person", "latent", 1),
        ("person-cf", "symmetric", 1),
        ("car-cf", "latent", 2),
        ("horse", "none", 10),
    ],
)
def test_an_earlier_model_is_the_exact_start(data, name, mirror, count):
    model = dpmjax.load_model(name).replace(label="flag", min_size=30)
    task = Task.of(data, "flag", TrainConfig(), model)
    assert (task.config.mirror, len(task.layout.geometries), task.start.absent) == (
        mirror,
        count,
        1,
    )
    for ours, theirs in zip(task.model(task.start.weights).views, model.views, strict=True):
        assert ours.geometry == theirs.geometry
        np.testing.assert_allclose(ours.filters, theirs.filters, atol=1e-6)
    with pytest.raises(InputError, match="stays one"):
        earlier.continued(model, TrainConfig(family="star" if "-cf" in name else "hierarchy"))


def test_the_command_adds_photos_to_a_work_folder(cli, devkit, data, unseen, tmp_path):
    config = dataclasses.replace(SMALL, depth=2, c=0.02, rounds=1)
    first = train_in(tmp_path / "first", data.spread(8), None, config)
    flags = "--config.c=0.02", "--config.mining_batch=300", "--config.cache_size=600"
    status, out, err = cli("train", f"--data={devkit}", "--workdir=more", "--init=first", *flags)
    assert status == 0 and out.strip() == "more/model.safetensors" and "round 1/1" in err
    more = dpmjax.load_model("more")
    assert more.geometries == first.geometries and len(more.trained_on) > len(first.trained_on)
    assert dpmjax.evaluate("more", unseen).ap > 0.8
    assert "no model.safetensors" in cli("show", devkit)[2]
