"""Language models that see and hear: Nemotron Omni, models composed from Hub towers, and transformers' own (`vlm`).

sources (what to load) -> frontend (media to tensors) -> batches -> nemotron_omni_step -> model -> exporting
"""
