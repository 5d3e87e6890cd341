"""All the tuning. Most kernels have a dense body for accelerators, and one for a CPU."""
