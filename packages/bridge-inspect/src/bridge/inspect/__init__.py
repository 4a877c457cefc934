"""Sees inside a model's layers: statistics while it trains, a report afterwards, and the origin of a NaN."""
