"""An earlier path of `bridge.models.vlm.media_task`."""

from bridge.models.vlm.media_task import *  # noqa: F403
