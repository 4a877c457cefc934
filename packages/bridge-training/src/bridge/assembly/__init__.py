"""The assembly line, which builds every model from its `ModelSpec`. Start reading at `line.py`."""
