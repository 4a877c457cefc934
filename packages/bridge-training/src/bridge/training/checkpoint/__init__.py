"""The run folder and its checkpoints. `docs/checkpoints-reference.md` gives the formats."""

MAX_PART_BYTES = 256 << 20
"""Tensors are stored in parts of at most this size, and a rank holds one part in host memory while it saves."""
