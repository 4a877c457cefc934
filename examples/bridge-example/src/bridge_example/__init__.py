"""Phi-3 on Megatron layers, a task for a model of its own, and a recipe for each."""
