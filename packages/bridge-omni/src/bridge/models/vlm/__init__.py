"""Fine-tunes a transformers image-text model as it is, and holds what every task with media needs."""
