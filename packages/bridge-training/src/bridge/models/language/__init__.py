"""Causal language models: their families and layers, their objectives, and generation."""
