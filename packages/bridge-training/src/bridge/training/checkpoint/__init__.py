"""The run folder and its checkpoints. `docs/checkpoints.md` gives the formats."""
