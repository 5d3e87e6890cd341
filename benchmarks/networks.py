"""Compares each network with its reference implementation: the outputs, and the time.

Usage: python benchmarks/networks.py [--write]

It needs torch, timm and transformers, which dpmjax itself does not. With --write, it also saves a
sample of the reference outputs for tests/test_networks.py.
"""

import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

import dpmjax
from dpmjax.features import FEATURES
from dpmjax.features.networks.resnet import stages

TIMED_GRID, SAMPLED_GRID, REPEATS = (24, 32), (9, 12), 15
MEAN, DEVIATION = 255 * np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def references() -> dict[str, Callable[[torch.Tensor], list[torch.Tensor]]]:
    """Returns functions from pixels [1, 3, height, width] to outputs that end in the channels."""
    dinov2 = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    return {
        "dinov2": lambda pixels: [dinov2(pixels).last_hidden_state[0, 1:]],
        "resnet18": lambda pixels: [each[0].permute(1, 2, 0) for each in resnet(pixels)[-2:]],
    }


def tensor_of(image: np.ndarray) -> torch.Tensor:
    """Normalises a photo for PyTorch."""
    return torch.from_numpy((image - MEAN) / DEVIATION).permute(2, 0, 1)[None]


def compare(name: str, reference: Callable) -> np.ndarray:
    """Prints a row of the table, and returns every eighth channel of the reference's outputs."""
    network, photo = FEATURES[name], dpmjax.sample_image("astronaut")
    small, large = (network.resized(photo, grid) for grid in (SAMPLED_GRID, TIMED_GRID))
    theirs = [each.numpy() for each in reference(tensor_of(small))]
    if name == "dinov2":
        ours = [network.activations(small, SAMPLED_GRID)]
    else:
        ours = stages(network.frozen(), (small - MEAN) / DEVIATION)[-2:]
    expected, found = (np.concatenate(each, axis=None) for each in (theirs, ours))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)

    runs = [
        lambda: np.asarray(network.activations(large, TIMED_GRID)),
        lambda: reference(tensor_of(large)),
    ]
    # In turns, so that both meet the same state of the machine. Idle threads spin for a while.
    times = [
        [timeit.timeit(run, lambda: time.sleep(0.25), number=1) for run in runs]
        for _ in range(1 + REPEATS)
    ]
    own, other = 1000 * np.median(times[1:], axis=0)
    print(f"| `{name}` | {own:.0f} ms | {other:.0f} ms | {error:.0e} |")
    return expected[::8]


if __name__ == "__main__":
    print("| Network | dpmjax | PyTorch | Relative difference |\n| --- | --- | --- | --- |")
    with torch.inference_mode():
        samples = {name: compare(name, each) for name, each in references().items()}
    if "--write" in sys.argv:
        np.savez(Path(__file__).parents[1] / "tests" / "network_outputs.npz", **samples)
