"""Object detection with deformable part models, in JAX."""

__version__ = "0.4.0"
