"""From users' files to the rows of each step.

    sources -> formats (rows) -> records (chats, pairs, documents) -> encoder (tokens)
            -> index (on disk) -> dataset (order, mixture) -> packing

Nothing here needs a process group or a GPU.
"""
