import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import dpmjax
from dpmjax._runtime.devices import chosen_kernels
from dpmjax.cli.main import COMMANDS, main
from dpmjax.detection.detections import no_detections
from dpmjax.detection.files import detect_in_files
from dpmjax.features.kinds import as_features
from dpmjax.io.images import as_rgb
from tests.synthetic import voc_xml

SETTINGS = "root_rows=3 root_columns=3 levels_per_octave=3 rounds=1 mining_batch=300 cache_size=600"
SMALL = [f"--config.{setting}" for setting in SETTINGS.split()]


def test_demo_as_a_process(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "dpmjax", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("face") == 1
    assert done.stderr.startswith("wrote dpmjax-demo.png")
    drawn = dpmjax.read_image(tmp_path / "dpmjax-demo.png")
    assert 0 < np.mean(drawn != dpmjax.sample_image("astronaut")) < 0.1


def test_a_second_process_compiles_nothing_but_what_was_cut_off(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    kept = []
    for _ in range(2):
        command = [sys.executable, "-m", "dpmjax", "demo"]
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
        kept.append(set((tmp_path / "cache/dpmjax").iterdir()))
    assert kept[0] and kept[1] == kept[0]
    compiled = [path.name.split("-")[0] for path in kept[0] if path.name.startswith("jit_")]
    assert compiled.count("jit_cells_of") == 1 and len(compiled) == len(set(compiled))

    entry = next(path for path in kept[0] if path.name.startswith("jit__choose"))
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert b"Warning" not in done.stderr and entry.stat().st_size > 0.9 * size


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_detection_imports_no_library_that_only_training_needs():
    code = "import sys, dpmjax.cli.detect; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jax" in modules and not {"scipy", "optax", "matplotlib", "yaml"} & set(modules)


def test_detect_prints_what_the_api_finds(cli, photo):
    status, out, _ = cli("detect", "photos", "--model=face,person-cf", "--threshold=-1.2")
    rows = json.loads(out)
    found = dpmjax.detect(
        list(map(dpmjax.load_model, ["face", "person-cf"])),
        dpmjax.read_image(photo),
        threshold=-1.2,
    )
    assert status == 0 and list(rows[0]) == [
        "image",
        "label",
        "score",
        "probability",
        "box",
        "parts",
    ]
    assert {row["image"] for row in rows} == {"photos/a.png"}
    assert [row["label"] for row in rows] == found.labels.tolist()
    for key, expected in [
        ("score", found.scores),
        ("probability", found.probabilities),
        ("box", found.boxes),
        ("parts", found.parts),
    ]:
        np.testing.assert_allclose([row[key] for row in rows], expected, atol=0.006)


@pytest.fixture
def two_classes(photo, tmp_path):
    """A file of two face models on hog-colour, and labels of both classes for the photo."""
    face = dpmjax.load_model("face")
    more = [(0, 0)] * 3 + [(0, as_features("hog-colour").channels - face.channels)]
    parts = [dataclasses.replace(c, filters=np.pad(c.filters, more)) for c in face.components]
    face = dataclasses.replace(face, components=parts, features="hog-colour", codebook=None)
    both = dpmjax.Model.joined([face, dataclasses.replace(face, label="head")])
    dpmjax.save_model(both, tmp_path / "both.safetensors")
    objects = [(name, (75, 65, 175, 165), False) for name in both.labels]
    photo.with_suffix(".xml").write_text(voc_xml(objects, (256, 256)))
    return "--model=both.safetensors"


def test_commands_take_a_file_of_several_classes_on_other_features(cli, two_classes):
    rows = json.loads(cli("detect", "photos", two_classes, "--draw=out")[1])
    assert [row["label"] for row in rows] == ["face", "head"] and rows[0]["box"] == rows[1]["box"]
    evaluate = "evaluate", "--data=photos", two_classes
    out = cli(*evaluate, "--voc_results=voc", "--coco_results=coco.json")[1]
    assert "mean all-point AP: 1.0000" in out and out.count("hog-colour cells filtered") == 2
    assert len(os.listdir("voc")) == 2
    [only] = json.loads(cli(*evaluate, "--label=Head", "--output=-")[1])["classes"]
    assert only["label"] == "Head" and "one of face, head" in cli(*evaluate, "--label=x")[2]
    assert cli("demo", two_classes)[1].split()[::8] == ["face", "head"]


def test_the_dense_kernels_find_the_same_in_a_folder(cli, photo):
    shutil.copy(photo, photo.with_stem("c"))
    photo.with_stem("b").write_text("not a photo")
    runs = [cli("detect", "photos", "--model=face", f"--kernels={k}") for k in ("dense", "cpu")]
    dense, cpu = ([row["box"] for row in json.loads(out)] for _, out, _ in runs)
    np.testing.assert_allclose(dense, cpu, atol=0.5)
    assert len(dense) == 2 and runs[0][2] == runs[1][2] and chosen_kernels() is None


def test_files_are_batched_by_their_real_sizes(tmp_path, monkeypatch):
    sides = [20, 20, 20, 90, 90, 100, 20]
    photos = [dpmjax.Photo(tmp_path / f"{n}.jpg", shape=(1, 1)) for n in range(len(sides))]
    for photo, side in zip(photos, sides, strict=True):
        Image.new("RGB", (side, side)).save(photo.path)
    monkeypatch.setattr("dpmjax.detection.detector._BATCH_PIXELS", 10_000)
    batches = []

    def many(_, images):
        batches.append([len(as_rgb(each)) for each in images])
        return [[no_detections()]] * len(images)

    monkeypatch.setattr(dpmjax.Detector, "many", many)
    with dpmjax.use_kernels("dense"):
        assert len(list(detect_in_files(dpmjax.Detector("face"), photos))) == len(sides)
        list(dpmjax.detect_many("face", [photo.path for photo in photos]))
    assert sorted(batches[:3]) == sorted(batches[3:]) == [[20], sides[:5], [100]]


def test_a_broken_file_in_a_folder_is_named_and_the_rest_is_written(cli, photo, tmp_path):
    (tmp_path / "photos/0.jpg").write_text("not a photo")
    status, out, err = cli("detect", "photos", "--model=face", "--output=out/found.json")
    assert (status, out) == (1, "") and "photos/0.jpg: not an image" in err
    assert len(json.loads((tmp_path / "out/found.json").read_text())) == 1


def test_drawings_replace_neither_sources_nor_each_other(cli, photo, tmp_path):
    (tmp_path / "photos/sub").mkdir()
    for name in ("sub/A.png", "a.detected.png"):
        shutil.copy(photo, tmp_path / "photos" / name)
    sources = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    assert cli("detect", "photos", "--model=face", "--draw=photos")[0] == 0
    assert all(path.read_bytes() == content for path, content in sources.items())
    assert len({str(path).lower() for path in tmp_path.rglob("*.png")}) == 6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("detect gone.jpg", "gone.jpg: No such file"),
        ("detect junk.txt", "junk.txt: not an image"),
        ("detect photos --model=gone", "gone: no such model file, and not one of bicycle"),
        ("detect photos --model=junk.txt", "junk.txt: not a safetensors file"),
        ("detect photos --method=best", "exact|cf|cf-cascade|cf-exact"),
        ("detect photos --kernels=gpu", "dense|cpu"),
        ("detect photos --draw=junk.txt/x", "junk.txt: it is a file"),
        ("detect photos --colour=red", "colour"),
        ("detect", "name an image file"),
        ("show face --output=model.doc", "model.doc: "),
        ("evaluate --model=face", "--data is required"),
        ("evaluate --model=face --data=junk.txt", "junk.txt: not a known layout"),
        ("train --label=x --workdir=w --data=gone", "gone: No such file"),
        ("train --label=x --workdir=w --data=gone --config=junk.txt", "junk.txt: SyntaxError"),
        ("train --label=x --workdir=w --data=gone --config.round=1", "unknown flag --config.round"),
        ("train --label=x --workdir=w --data=gone --config.rounds=many", "many"),
        ("train --label=x --workdir=w --data=gone --config=typed.py", "rounds must be a whole"),
        ("detect photos --coordinator=nowhere --num_processes=2 --process_id=0", "HOST:PORT"),
        ("find photos", "unknown command 'find'"),
    ],
)
def test_bad_input_gives_one_message(cli, photo, tmp_path, arguments, cause):
    (tmp_path / "junk.txt").write_text("some words here")
    (tmp_path / "typed.py").write_text(
        "import dpmjax\ndef get_config(): return dpmjax.TrainConfig(rounds='3')"
    )
    status, out, err = cli(*arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("dpmjax: ") and cause in err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_only_the_commands_own_flags(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    out = capsys.readouterr().out
    assert f"dpmjax {command}" in out
    assert ("--workdir" in out) == (command == "train")


def test_train_evaluate_calibrate_and_show(cli, devkit, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dpmjax\ndef get_config(): return dpmjax.TrainConfig(seed=7, rounds=9)"
    )
    train = (
        "train",
        f"--data={devkit}",
        "--label=FLAG",
        "--workdir=run",
        *SMALL,
        "--config",
        "mine.py",
    )
    status, out, err = cli(*train)
    assert (status, out) == (0, "run/model.safetensors\n") and "round 1/1" in err
    assert json.loads((tmp_path / "run/settings.json").read_text())["seed"] == 7

    saved = (tmp_path / "run/model.safetensors").read_bytes()
    status, _, err = cli(*train, "--config.c=0.5")
    assert status == 1 and "different c" in err
    assert cli(*train)[0] == 0 and (tmp_path / "run/model.safetensors").read_bytes() == saved

    model = "--model=run/model.safetensors"
    status, out, _ = cli(
        "evaluate", f"--data={devkit}", model, "--output=r.json", "--voc_results=voc"
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert status == 0 and report["ap"] > 0.8 and report["images"] == 10
    assert f"all-point (PASCAL VOC 2010)        {report['ap']:.4f}" in out
    name, score, *box = (
        (tmp_path / "voc/comp3_det_val_flag.txt").read_text().splitlines()[0].split()
    )
    best = json.loads(
        cli("detect", devkit / f"JPEGImages/{name}.jpg", model, "--threshold=-1.3")[1]
    )[0]
    np.testing.assert_allclose(
        np.array([score, *box], float),
        np.add([best["score"], *best["box"]], [0, 1, 1, 0, 0]),
        atol=0.011,
    )

    assert (
        cli("calibrate", f"--data={devkit}", "--split=val", model, "--output=c.safetensors")[0] == 0
    )
    status, out, _ = cli("show", "c.safetensors", "--output=model.png")
    assert status == 0 and "21 filters, 3 cells high and 3 wide" in out
    assert dpmjax.read_image(tmp_path / "model.png").std() > 20


def test_a_split_without_labels_still_gives_voc_results(cli, photo, tmp_path):
    for folder in ("Annotations", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ImageSets/Main/test.txt").write_text("a\n")
    assert (
        cli("evaluate", "--data=.", "--images=photos", "--model=face", "--voc_results=out")[0] == 0
    )
    assert (tmp_path / "out/comp3_det_test_face.txt").read_text().startswith("a ")


def test_training_and_detection_work_with_64_bit_jax(devkit, tmp_path):
    script = (
        "from dpmjax.cli.main import main; import sys\n"
        "main(['train', '--label=flag', '--workdir=.', '--config.depth=2', *sys.argv[1:]])\n"
        "for method in ('exact', 'cf-exact'):\n"
        "    main(['evaluate', sys.argv[1], '--model=model.safetensors', f'--method={method}',"
        " f'--output={method}.json'])"
    )
    command = [sys.executable, "-c", script, f"--data={devkit}", *SMALL]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"JAX_ENABLE_X64": "1"}, check=True)
    for method in ("exact", "cf-exact"):
        assert json.loads((tmp_path / f"{method}.json").read_text())["ap"] > 0.5
