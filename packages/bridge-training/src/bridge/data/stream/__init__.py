"""Rows that are read, checked and encoded while the run goes, in place of an index.

    slices (pieces of files) -> readers (shuffled, pass after pass) -> schedule (whose turn it is)
        -> workers (Energon's loader; they encode) -> peers (all ranks join their rows) -> samples -> feed (steps)

The order follows from the seed and the files alone. Workers only share out its rows, so a run and its saved state
are the same on any number of ranks and workers. A change to that order needs a new `feed.STREAM_FORMAT`.
"""
