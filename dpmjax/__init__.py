"""Object detection with deformable part models, in JAX."""

# Importing optax and matplotlib takes longer than searching a photo.
__lazy_modules__ = [
    "dpmjax.learning.calibration",
    "dpmjax.learning.codebook",
    "dpmjax.learning.config",
    "dpmjax.evaluation.report",
    "dpmjax.learning.pipeline",
    "dpmjax.learning.solver",
    "dpmjax.plots.model",
]

from dpmjax._runtime.devices import use_kernels
from dpmjax._runtime.hosts import join_hosts
from dpmjax.detection.detections import Detections
from dpmjax.detection.detector import Detector, detect, detect_in_pyramid, detect_many
from dpmjax.detection.fixed import detect_fixed
from dpmjax.detection.maps import score_maps
from dpmjax.errors import InputError
from dpmjax.evaluation.report import Report, evaluate
from dpmjax.features.base import Features
from dpmjax.features.hog import bundled_codebook, hog
from dpmjax.features.networks.pretrained import use_weights
from dpmjax.features.pyramid import Pyramid, feature_pyramid, hog_pyramid, pyramid_from_levels
from dpmjax.io.dataset import Dataset, Labelled, Photo
from dpmjax.io.images import read_image, sample_image
from dpmjax.io.layouts import load_dataset
from dpmjax.io.model_file import load_model, save_model
from dpmjax.learning.calibration import calibrate
from dpmjax.learning.codebook import learn_codebook
from dpmjax.learning.config import TrainConfig
from dpmjax.learning.pipeline import train
from dpmjax.learning.solver import hinge_loss
from dpmjax.models.hierarchy import Component, Geometry
from dpmjax.models.model import Hierarchy, Model
from dpmjax.plots.detections import draw_detections
from dpmjax.plots.model import draw_model
from dpmjax.scoring.placement import placement_score
from dpmjax.search.cf import search_cf
from dpmjax.search.methods import Method
from dpmjax.search.placements import Placements
from dpmjax.search.roots import plan_roots

__version__ = "0.4.0"
__all__ = [
    "Component",
    "Dataset",
    "Detections",
    "Detector",
    "Features",
    "Geometry",
    "Hierarchy",
    "InputError",
    "Labelled",
    "Method",
    "Model",
    "Photo",
    "Placements",
    "Pyramid",
    "Report",
    "TrainConfig",
    "bundled_codebook",
    "calibrate",
    "detect",
    "detect_fixed",
    "detect_in_pyramid",
    "detect_many",
    "draw_detections",
    "draw_model",
    "evaluate",
    "feature_pyramid",
    "hinge_loss",
    "hog",
    "hog_pyramid",
    "join_hosts",
    "learn_codebook",
    "load_dataset",
    "load_model",
    "placement_score",
    "plan_roots",
    "pyramid_from_levels",
    "read_image",
    "sample_image",
    "save_model",
    "score_maps",
    "search_cf",
    "train",
    "use_kernels",
    "use_weights",
]
