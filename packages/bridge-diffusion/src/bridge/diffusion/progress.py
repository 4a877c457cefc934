"""Where `with_progress` used to be."""

from bridge.data.progress import with_progress as with_progress
