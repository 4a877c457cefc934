"""Processes, devices and process groups."""


class PeerError(RuntimeError):
    """Another rank has failed."""
