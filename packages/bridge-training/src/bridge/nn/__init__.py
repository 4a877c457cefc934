"""Kernels and layers that any model can use. They know nothing of configs, data files or the loop."""
