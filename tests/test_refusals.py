"""Mistakes get one clear error, and soon."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image

import dpmjax
from dpmjax import InputError
from tests.synthetic import noise

IMAGE = noise(40, 50)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, _: dpmjax.detect(IMAGE, model), "expected a model.*order"),
        (lambda model, _: dpmjax.detect(model, model), "expected an image"),
        (lambda model, _: dpmjax.detect(model, None), "expected an image"),
        (lambda model, _: dpmjax.detect(model, IMAGE, threshold="0"), "threshold must be a number"),
        (lambda model, _: dpmjax.detect(model, IMAGE, top_k=True), "top_k must be a whole"),
        (lambda model, _: dpmjax.detect_in_pyramid(model, IMAGE), "expected a Pyramid"),
        (lambda model, _: dpmjax.detect_many(model, IMAGE), "several images"),
        (lambda model, _: dpmjax.detect_many(model, IMAGE[..., 0]), "several images"),
        (lambda model, _: dpmjax.detect_many(model, Image.fromarray(IMAGE)), "several images"),
        (lambda model, _: dpmjax.detect_many(model, "a.jpg"), "several images"),
        (lambda model, data: dpmjax.evaluate(data, model), "expected a model"),
        (lambda model, data: dpmjax.calibrate(data, model), "expected a model"),
        (lambda _, data: dpmjax.train("flag", data), "the data, then the name"),
        (lambda _, data: dpmjax.train(data, "flag", {"rounds": 1}), "then a TrainConfig"),
        (lambda model, _: dpmjax.save_model("x.safetensors", model), "expected the path"),
        (lambda model, _: dpmjax.draw_detections(model, IMAGE), "an image and then"),
    ],
)
def test_swapped_or_mistyped_arguments_are_named(person, data, call, cause):
    with pytest.raises(InputError, match=cause):
        call(person, data)


def test_names_paths_and_pillow_images_stand_for_models_and_pixels(photo):
    expected = dpmjax.detect(dpmjax.load_model("face"), dpmjax.read_image(photo))
    dpmjax.save_model("face", path := photo.with_suffix(".safetensors"))
    with Image.open(photo) as image:
        results = [dpmjax.detect("face", image), *dpmjax.detect_many([path], [photo, image])]
    np.testing.assert_array_equal([each.boxes for each in results], [expected.boxes] * 3)
    assert len(expected) == 1 and dpmjax.draw_detections(photo, expected).size == (256, 256)
    assert dpmjax.draw_model(path).axes and dpmjax.learn_codebook(photo.parent, 4).shape == (4, 32)


def element(kind, body):
    return struct.pack("<II", kind, len(body)) + body + bytes(-len(body) % 8)


def array(array_class, count, *rest):
    head = element(6, struct.pack("<II", array_class, 0)), element(5, struct.pack("<II", count, 1))
    return element(14, b"".join([*head, element(1, b"model"), *rest]))


def nested(depth):
    content = element(14, b"")
    for _ in range(depth):
        content = array(1, 1, content)
    return content


@pytest.mark.parametrize(
    "variable",
    [
        lambda: array(6, 10**7, element(9, bytes(8 * 10**7))),
        lambda: array(1, 3 * 10**8),
        lambda: array(2, 10**5, element(5, struct.pack("<I", 1)), element(1, b"x" * 3000)),
        lambda: nested(500),
    ],
    ids=["zeros", "cells", "fields", "nesting"],
)
def test_a_small_matlab_file_cannot_take_much_memory(tmp_path, variable):
    packed = zlib.compress(variable())
    header = b"MATLAB 5.0".ljust(124) + b"\x00\x01IM" + struct.pack("<II", 15, len(packed))
    (tmp_path / "x.mat").write_bytes(header + packed)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"x\.mat: it is far larger than a model"):
            dpmjax.load_model(tmp_path / "x.mat")
        assert tracemalloc.get_traced_memory()[1] < 60 * 2**20
    finally:
        tracemalloc.stop()
