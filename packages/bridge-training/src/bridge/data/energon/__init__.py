"""What Energon's users have: prepared datasets, metadatasets, field maps and object stores.

Their descriptions are read as plain values. No class that they name is imported, and no code beside them is run.
"""
