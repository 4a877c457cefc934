"""From files to samples to packs."""
