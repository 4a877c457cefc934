"""The one index of every kind of model: each row is checked once, and can then be read by its number.

    indexer    what a kind of model makes of its rows: tokens, latents or pictures
    blocks     a file in the cache that holds what became of some consecutive rows
    parts      the blocks of one data file, which any number of processes fill together
    building   the pass over a source, on every core
    table      a source's blocks joined, as training reads them

Only the table belongs to a whole source, and it is made from the blocks without reading a row. So a file that is added
or changed costs only its own blocks, and a pass that is killed loses only the blocks under way.
"""

FINGERPRINT_RULES = {"data.fingerprint": 2}
"""Part of every run's identity: how `data.train` was worked out. Releases before 0.2 did not write it."""
