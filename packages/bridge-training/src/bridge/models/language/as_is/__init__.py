"""Trains any causal transformers model in its own modules, packed where a probe shows that to be exact.

spec (the description) -> probe, on a stand_in -> passes (one call of the model) -> attention, restarts, balance
"""
