"""Fine-tunes a transformers image-text model as it is, with its own processor."""
