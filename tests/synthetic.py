"""Made-up models and data sets."""

import jax
import numpy as np
from PIL import Image, ImageDraw

from dpmjax import Component, Model
from dpmjax.models import StarComponent, StarGeometry


def random_component(geometry, seed=0):
    """Has springs about as strong as the filters' contrast, so that both decide placements."""
    random = np.random.default_rng(seed)
    zeros = Component.zeros(geometry)
    springs, laterals = random.uniform(0, 0.15, (2, *zeros.springs.shape))
    filters = random.normal(0, 0.3, zeros.filters.shape)
    component = Component(filters, springs, laterals * (geometry.links == "lateral"), 0.3, geometry)
    return jax.tree.map(lambda array: np.asarray(array, np.float32), component)


def random_star(seed=0, spring=0.02, **fields):
    """Has two components of three parts, with roots of any shape that cut into at most 4 blocks."""
    random = np.random.default_rng(seed)
    components = []
    for shape in random.integers(3, 10, (2, 2)):
        anchors = random.integers(0, 2 * shape - 5, (3, 2)).tolist()
        geometry = StarGeometry(tuple(shape.tolist()), tuple(map(tuple, anchors)))
        zeros = geometry.zeros(32)
        root, filters = (random.normal(0, 0.05, each.shape) for each in (zeros.root, zeros.filters))
        springs, slopes = spring * random.uniform([0.5, -2], [1.5, 2], (3, 2, 2)).transpose(2, 0, 1)
        arrays = (
            a.astype("f4") for a in (root, filters, springs, slopes, random.normal(0, 0.1, 2))
        )
        components.append(StarComponent(*arrays, geometry))
    return Model(tuple(components), **fields)


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def scene(seed, boxes, size=(240, 176)):
    """Draws clutter, and in each (box, faces left) a pennant on a pole."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(noise(6, 8, seed) // 3 + 80).resize(size, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(8):
        corner = random.uniform(0, size)
        shape = [*corner, *(corner + random.uniform(8, 60, 2))]
        (draw.ellipse, draw.rectangle)[random.integers(2)](shape, outline="black", width=2)
    for (x1, y1, x2, y2), left in boxes:
        pole, tip = (x2 - 3, x1) if left else (x1 + 3, x2)
        draw.polygon([(pole, y1), (tip, (2 * y1 + y2) / 3), (pole, (y1 + 2 * y2) / 3)], "white")
        draw.line([(pole, y1), (pole, y2)], "white", 6)
    return image


def voc_xml(objects, size=(240, 176)):
    """Takes (name, half-open box, difficult) for each object."""
    body = "".join(
        f"<object><name>{name}</name><difficult>{int(difficult)}</difficult><bndbox>"
        f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        "</bndbox></object>"
        for name, (x1, y1, x2, y2), difficult in objects
    )
    sides = f"<width>{size[0]}</width><height>{size[1]}</height>"
    return f"<annotation><size>{sides}</size>{body}</annotation>"


def write_devkit(folder, counts=(("train", 24), ("val", 10))):
    """Half of the pennants are tall and half wide, and they face either way."""
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    seed = 0
    for split, count in counts:
        names = [f"{split}{index:03}" for index in range(count)]
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names))
        for name in names:
            random = np.random.default_rng(seed := seed + 1)
            sides = np.round(random.uniform(1, 1.4) * np.array([(54, 72), (72, 54)][seed % 2]))
            corner = random.integers(4, (236, 172) - sides)
            box = [int(edge) for edge in (*corner, *(corner + sides))]
            scene(seed, [(box, seed % 4 < 2)]).save(folder / "JPEGImages" / f"{name}.jpg")
            (folder / "Annotations" / f"{name}.xml").write_text(voc_xml([("flag", box, False)]))
    return folder
