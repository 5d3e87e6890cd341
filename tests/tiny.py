"""A network that needs no download, and drawn photos of two look-alike classes."""

import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from dpmjax import Dataset, Labelled, Photo
from dpmjax.features import Network
from tests.synthetic import noise

COLOURS = {"cherry": (220, 30, 40), "plum": (200, 30, 170), "lime": (60, 220, 40)}


class Seeded:
    """Stands in for published weights."""

    source = "seed 0"

    def load(self):
        return {"mix": np.random.default_rng(0).normal(size=(4, 16)).astype("f4")}


class Tiny(Network):
    """Random functions of each cell's mean colour."""

    name, stride, width, pretrained = "tiny", 4, 16, Seeded()

    @staticmethod
    def prepared(arrays):
        return arrays["mix"]

    @staticmethod
    def forward(frozen, pixels):
        means = pixels.reshape(len(pixels) // 4, 4, -1, 4, 3).mean(axis=(1, 3))
        return jnp.tanh(means @ frozen[:3] / 2 + frozen[3])


def fruit(folder, count, seed=0, labels=("cherry", "plum")):
    """Each photo has an ellipse of each class, of any size and aspect ratio, side by side."""
    folder.mkdir(parents=True, exist_ok=True)
    random, photos = np.random.default_rng(seed), []
    for number in range(count):
        image = Image.fromarray(noise(6, 8, 99 * seed + number) // 4 + 80).resize((160, 120))
        objects = []
        for left, label in zip((0, 80), random.permutation(labels), strict=False):
            sides = random.integers((30, 30), (70, 90))
            corner = random.integers(2, (78, 118) - sides) + np.array([left, 0])
            box = (*corner.tolist(), *(corner + sides).tolist())
            ImageDraw.Draw(image).ellipse(box, COLOURS[label])
            objects.append(Labelled(box, str(label)))
        image.save(folder / f"{number}.png")
        photos.append(Photo(folder / f"{number}.png", tuple(objects)))
    return Dataset(tuple(photos))
