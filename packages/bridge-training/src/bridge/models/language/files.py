"""An earlier path of `bridge.assembly.files`."""

from bridge.assembly.files import ModelFiles, loading

__all__ = ["ModelFiles", "loading"]
