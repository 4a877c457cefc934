"""Tells a failure of the disk or the system from a fault of a file, which the index would remember."""

import errno

from bridge.data.energon.stores import StoreError

_PASSING = frozenset(
    {errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN}
    | {errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ECONNABORTED, errno.ECONNRESET}
)


def raise_if_passing(error: BaseException, name: object) -> None:
    """Raises `StoreError` if `error`, or one that led to it, says nothing about the content of the file `name`."""
    cause: BaseException | None = error
    while cause is not None:
        # FFmpeg's errors use the same numbers for damaged files.
        is_the_systems = type(cause).__module__ == "builtins"
        if is_the_systems and isinstance(cause, OSError) and cause.errno in _PASSING:
            raise StoreError(f"{name} cannot be read just now: {cause.strerror}. Run the same command again.") from None
        cause = cause.__context__
