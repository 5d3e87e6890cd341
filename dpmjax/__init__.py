"""Object detection with deformable part models, in JAX."""

# Importing optax and matplotlib takes longer than searching a photo.
__lazy_modules__ = ["dpmjax.learning.calibration", "dpmjax.learning.pipeline", "dpmjax.plots.model"]

from dpmjax._runtime.hosts import join_hosts
from dpmjax.detection.boxes import clip_boxes, suppress
from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector, detect, detect_in_pyramid, detect_many
from dpmjax.errors import InputError
from dpmjax.evaluation.report import Report, evaluate
from dpmjax.features.hog import hog
from dpmjax.features.pyramid import Pyramid, hog_pyramid, pyramid_from_levels
from dpmjax.io.dataset import Dataset, Labelled, Photo
from dpmjax.io.images import read_image, sample_image
from dpmjax.io.layouts import load_dataset
from dpmjax.io.model_file import bundled_codebook, load_model, save_model
from dpmjax.learning.calibration import calibrate
from dpmjax.learning.codebook import learn_codebook
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.pipeline import train
from dpmjax.models.hierarchy import Component, Geometry, Hierarchy
from dpmjax.models.star import Star, StarComponent, StarGeometry
from dpmjax.plots.detections import draw_detections
from dpmjax.plots.model import draw_model
from dpmjax.scoring.bounds import (
    chebyshev_bounds,
    holder_bounds,
    lookup_table,
    quantise,
    quantise_pyramid,
)
from dpmjax.scoring.extents import object_boxes, part_boxes, regress_boxes, star_boxes
from dpmjax.scoring.placement import placement_features, placement_score
from dpmjax.search.cf import search_cf
from dpmjax.search.cf_bounds import search_cf_bounds
from dpmjax.search.exact import rescore_exact, search_exact
from dpmjax.search.roots import Hypotheses, plan_roots
from dpmjax.search.stars.bank import pack_star
from dpmjax.search.stars.cascade import search_cascade_bounds, search_cascade_pca
from dpmjax.search.stars.dtbb import search_dtbb, search_dtbb_bounds
from dpmjax.search.stars.exact import search_star_exact
from dpmjax.search.stars.rescore import rescore_star
from dpmjax.search.stars.sites import plan_sites

__version__ = "0.4.0"
__all__ = [
    "Component",
    "Dataset",
    "Detections",
    "Detector",
    "Geometry",
    "Hierarchy",
    "Hypotheses",
    "InputError",
    "Labelled",
    "Photo",
    "Pyramid",
    "Report",
    "Star",
    "StarComponent",
    "StarGeometry",
    "TrainConfig",
    "bundled_codebook",
    "calibrate",
    "chebyshev_bounds",
    "clip_boxes",
    "detect",
    "detect_in_pyramid",
    "detect_many",
    "draw_detections",
    "draw_model",
    "evaluate",
    "hog",
    "hog_pyramid",
    "holder_bounds",
    "join_hosts",
    "learn_codebook",
    "load_dataset",
    "load_model",
    "lookup_table",
    "object_boxes",
    "pack_star",
    "part_boxes",
    "placement_features",
    "placement_score",
    "plan_roots",
    "plan_sites",
    "pyramid_from_levels",
    "quantise",
    "quantise_pyramid",
    "read_image",
    "regress_boxes",
    "rescore_exact",
    "rescore_star",
    "sample_image",
    "save_model",
    "search_cascade_bounds",
    "search_cascade_pca",
    "search_cf",
    "search_cf_bounds",
    "search_dtbb",
    "search_dtbb_bounds",
    "search_exact",
    "search_star_exact",
    "star_boxes",
    "suppress",
    "train",
]
