"""Runs the code that the manual and the notebooks show."""

import json
import pkgutil
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot as plt

import dpmjax

ROOT = Path(__file__).parents[1]


def run_notebook(name):
    """Runs the cells in order, and draws every figure that they make. Returns their variables."""
    matplotlib.use("agg")
    cells, names = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            for number in plt.get_fignums():
                plt.figure(number).canvas.draw()
            plt.close("all")
    return names


def test_the_notebook_on_detection_runs(capsys):
    assert len(run_notebook("detect")["close"]) and capsys.readouterr().out.count("best score") == 4


def test_the_notebook_on_methods_runs():
    holder, tight, tighter = run_notebook("methods")["failures"].values()
    assert holder == 0 <= tight < 0.05 < tighter < 0.5


def test_the_notebook_on_training_finds_faces_with_no_config(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DPMJAX_FACES", (shared / "faces").absolute().as_uri())
    names = run_notebook("train")
    assert names["test"].count("face") == 25 and names["report"].ap >= 0.9


def test_the_examples_of_pure_functions_run(release5, monkeypatch):
    monkeypatch.chdir(release5("car").parent)
    page = (ROOT / "docs/api.md").read_text().split("## Pure functions")[1]
    names = {}
    fixed, hierarchy, star, method, kind, own = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(fixed, names)
    assert names["batch"].boxes.shape == (2, 100, 4) and len(names["first"])
    assert np.isfinite(names["score"]) and names["gradient"].components[0].root.any()
    exec(hierarchy, names)
    score = sum(
        np.sum(getattr(names["component"], name) * getattr(names["features"], name))
        for name in ("filters", "springs", "laterals", "bias")
    )
    assert float(score) == pytest.approx(float(names["found"].scores.max()), abs=1e-4)
    exec(star, names)
    assert (names["lower"] <= names["upper"]).all() and not len(names["scores"])
    exec(method + kind, names)
    assert len(names["faces"]) == 1 and 0.3 < names["shades"].level(0).mean() < 0.6
    exec(own, names)
    assert len(names["detections"]) == 3
    # Without springs or a bias, the score is linear in the maps alone.
    by_maps = sum(np.vdot(names["by_maps"][k], level) for k, level in names["maps"].items())
    assert float(by_maps) == pytest.approx(names["detections"].scores[0], abs=1e-3)


def test_the_manual_names_every_public_name_and_setting():
    api, training = ((ROOT / f"docs/{page}.md").read_text() for page in ("api", "training"))
    assert [name for name in dpmjax.__all__ if f"`{name}" not in api] == []
    assert [name for name in vars(dpmjax.TrainConfig()) if f"`{name}`" not in training] == []


def test_imports_point_up_the_table_of_folders():
    table = (ROOT / "docs/architecture.md").read_text().split("##")[0]
    folders = re.findall(r"^\| `(\w+)/`", table, re.MULTILINE)
    assert set(folders) == {path.parent.name for path in ROOT.glob("dpmjax/*/__init__.py")}
    for rank, folder in enumerate(folders):
        for path in (ROOT / "dpmjax" / folder).rglob("*.py"):
            imported = re.findall(r"^\s*from dpmjax\.(\w+)", path.read_text(), re.MULTILINE)
            assert not set(imported) & set(folders[rank + 1 :]), path


def test_each_equation_leads_to_a_function():
    table = (ROOT / "docs/architecture.md").read_text().split("## The equations")[1].split("##")[0]
    names = re.findall(r"\| `([\w.]+)` \|", table)
    assert len(names) >= 15 and all(callable(pkgutil.resolve_name(f"dpmjax.{n}")) for n in names)


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, to) for page in pages for to in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    ]
    assert links and [to for page, to in links if not (page.parent / to).exists()] == []
