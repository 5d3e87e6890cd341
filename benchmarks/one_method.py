"""Times one model and method on photos of growing size, in a process that has compiled nothing.

Usage: python one_method.py MODEL METHOD PHOTO...
It prints a line of JSON for each photo.
"""

import json
import re
import sys
import timeit
from pathlib import Path

import dpmjax
from dpmjax.detection.searcher import searcher_for

_FEATURES, _PCA_FEATURES = 32, 6
# Multiply-adds of `product_kernel` for each one of a plain correlation, with 48 filters.
_STAR_SHARE = (81 * 32 * 48 + 2 * 729 * 32 + 468 * 48) / (16 * 36 * 32 * 48)


def measure(detector: dpmjax.Detector, path: str) -> dict[str, float]:
    """Returns seconds by stage, the peak memory so far, and the least work that they involve."""
    image = dpmjax.read_image(path)
    pieces = searcher_for(detector.models[0], detector.settings[0]).lay_out(image.shape)

    first = timeit.timeit(lambda: detector(image), number=1)
    repeat = 2 if image.size > 10**7 else 7
    decode, pyramid, total = (
        min(timeit.repeat(stage, number=1, repeat=repeat))
        for stage in (
            lambda: dpmjax.read_image(path),
            lambda: detector.build_pyramids(image),
            lambda: detector(image),
        )
    )
    found, plans = detector(image), [each.plan for each in pieces]
    share = _STAR_SHARE if detector.models[0].family == "star" else 1
    products = _FEATURES * found.work + _PCA_FEATURES * found.pca_products
    pixels = sum(int(plan.images.shape.prod(axis=1).sum()) for plan in plans)
    cells = sum(int(plan.levels.grid.prod(axis=1).sum()) for plan in plans)
    # Unlike getrusage, this does not count what the parent process had used.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {
        "compile": max(first - total, 0),
        "decode": decode,
        "pyramid": pyramid,
        "total": total,
        "gigabytes": int(peak) / 2**20,
        "multiply_adds": share * products + 2 * found.lookups,
        "bytes": 2 * 4 * (3 * pixels + _FEATURES * cells),
    }


if __name__ == "__main__":
    model, method, *photos = sys.argv[1:]
    chosen = dpmjax.Detector(dpmjax.load_model(model), method=method, threshold=-0.5)
    for photo in photos:
        print(json.dumps(measure(chosen, photo)), flush=True)
