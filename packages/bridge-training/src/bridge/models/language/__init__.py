"""Causal language models: fine-tuning, pretraining and DPO."""
