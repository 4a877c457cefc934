"""Replies in batches, from the weights of a model that may be in the middle of training."""
