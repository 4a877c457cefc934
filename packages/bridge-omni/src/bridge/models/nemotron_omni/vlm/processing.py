"""An earlier path of `bridge.models.vlm.processing`."""

from bridge.models.vlm.processing import *  # noqa: F403
