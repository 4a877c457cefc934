"""Phi-3 on Megatron layers, and a recipe for it."""
