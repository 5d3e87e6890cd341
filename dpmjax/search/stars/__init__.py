"""The searches of a mixture of stars. Pure JAX."""
