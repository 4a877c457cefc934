"""Language models that see and hear: Nemotron Omni, and models composed from Hub towers.

sources (what to load) -> frontend (media to tensors) -> pack -> model -> exporting
"""
