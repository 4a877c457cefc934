"""An earlier path of `bridge.models.vlm.source`."""

from bridge.models.vlm.source import *  # noqa: F403
