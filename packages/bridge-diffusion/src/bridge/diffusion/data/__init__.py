"""From clips and captions to latent shards, and from those to packs."""
