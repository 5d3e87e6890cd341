"""Runs each experiment at its quick setting, on drawn data, in one shared work folder."""

import importlib
import json
from pathlib import Path

import pytest

import dpmjax
from dpmjax.cli.command import Command
from dpmjax.experiments.study import Study, launch


@pytest.fixture(scope="module")
def run(devkit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")

    def run(name, *flags, writes):
        module = importlib.import_module(f"dpmjax.experiments.{name}")
        arguments = [f"--data={devkit}", f"--workdir={folder}", "--quick", "--config.depth=2"]
        arguments.append("--config.seed=5")  # From six photos, one seed in five learns little.
        assert launch(module.main, module.__doc__, [*arguments, *flags]) == 0
        if "png" in writes:
            assert dpmjax.read_image(folder / f"quick/{name}.png").std() > 5
        if "md" in writes:
            assert (folder / f"quick/{name}.md").read_text().count("\n") >= 3
        return json.loads((folder / f"quick/{name}.json").read_text())["results"]

    return run


def test_table1(run):
    rows = run("table1", writes="md")
    assert len({(row["links"], row["trained with"]) for row in rows}) == 4
    assert min(min(row["AP, cf"], row["AP, exact"]) for row in rows) > 0.5


def test_the_quick_setting_suits_tall_objects_and_the_papers_config(shared, tmp_path):
    config = Path(__file__).parents[1] / "configs/inria.py"
    arguments = [f"--data={shared}/INRIAPerson", f"--config={config}", f"--workdir={tmp_path}"]
    study = Study(Command("", [*arguments, "--quick"]), "table1")
    [(rows, columns)] = (each.shape for each in study.model("person").geometries)
    assert rows > 2 * columns


def test_tables2to4(run):
    rows = {row["method"]: row for row in run("tables2to4", writes="md")}
    order = ["cf-cascade", "cf", "cf-exact, k = 10", "cf-exact, k = 100"]
    works = [rows[name]["work"] for name in order]
    assert works == sorted(works)
    assert rows["cf"]["work"] < rows["exact"]["dense_work"] < rows["exact"]["work"]


def test_figure1(run):
    root, part = run("figure1", writes="png")["share_of_places_evaluated"]
    assert root == 1 and 0.1 < part < 0.4


def test_figure2c(run):
    # With two depths, the greedy choice of the last is the exact one.
    assert run("figure2c", writes="png")[0]["all parts"] > 0.95


def test_figure4(run):
    results = run("figure4", writes="png")
    assert (
        max(map(max, results["tree"]["laterals"]))
        == 0
        < min(map(min, results["lateral"]["laterals"]))
    )


def test_figure6(run):
    results = run("figure6", "--windows=3,5", writes="png md")
    assert results["m = 5"]["work"] > 2 * results["m = 3"]["work"]


def test_figure7(run):
    rows = run("figure7", writes="png md")
    assert {row["links"] for row in rows} == {"lateral", "tree"}
    assert all(abs(row["mean gap"]) < 1e-4 for row in rows)


def test_figure8(run):
    assert min(aps["flag"] for aps in run("figure8", writes="png md").values()) > 0.5


def test_figure9(run):
    speed_ups = [point["speed_up"] for point in run("figure9", writes="png")["flag"]]
    assert speed_ups == sorted(speed_ups) and speed_ups[-1] > speed_ups[0]
