"""Reads tensors from Megatron-Bridge's pickles without running anything that they name.

Nothing is ever imported. The few names that a pickled tensor needs are answered by functions of this
module, and any other name refuses the file. Neither `torch.load` nor its allow-list is involved.
"""

import functools
import io
import math
import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any, ClassVar

import torch
from torch import Tensor

from bridge.data.rows import BadRowError

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
}
# These set attributes, make objects, name globals by a number, or allocate whatever size they declare.
_REFUSED_OPCODES = pickle.BUILD + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.OBJ + pickle.BYTEARRAY8
_REFUSED_OPCODES += pickle.EXT1 + pickle.EXT2 + pickle.EXT4


class UnsafePickleError(Exception):
    """Not a bad row: no setting lets a shard that holds one be used."""


def _view(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    if not all(type(size) is int for size in shape) or math.prod(shape) > len(storage):
        raise ValueError("a tensor is larger than its storage")
    return Tensor.as_strided(storage, shape, strides, offset)


def _storage(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _legacy_storage(payload: bytes) -> Tensor:
    """torch's older format: five pickles, of which the fourth describes the storage, then a count and the values."""
    stream = io.BytesIO(payload)
    pickles = [_Unpickler(stream, lambda described: described).load() for _ in range(5)]
    _, dtype, _, _, count, *_ = pickles[3]
    stated = int.from_bytes(stream.read(8), "little")
    storage = _storage(stream.read(), dtype)
    if not stated == count == len(storage):
        raise ValueError("a storage is cut short")
    return storage


_ALLOWED: dict[tuple[str, str], Any] = {
    ("torch._utils", "_rebuild_tensor_v2"): _view,
    ("torch.storage", "_load_from_bytes"): _legacy_storage,
    ("megatron.core.safe_globals", "safe_load_from_bytes"): _legacy_storage,  # its name once Megatron is imported
    ("collections", "OrderedDict"): lambda: {},  # noqa: PIE807  (`dict` would take arguments)
    **{("torch", name): dtype for name, dtype in _STORAGES.items()},
}


def _refuse_opcode(_: Any) -> None:
    raise UnsafePickleError("builds an object that is not a tensor")


class _Unpickler(pickle._Unpickler):
    """The Python implementation, whose opcodes can be withdrawn."""

    dispatch: ClassVar = pickle._Unpickler.dispatch | dict.fromkeys(_REFUSED_OPCODES, _refuse_opcode)

    def __init__(self, stream: IO[bytes], find_storage: Callable[[Any], Any] | None = None) -> None:
        super().__init__(stream)
        self._find_storage = find_storage

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise UnsafePickleError(f"names {f'{module}.{name}'[:80]}, which is not on the allow-list for tensors")
        return _ALLOWED[module, name]

    def persistent_load(self, described: Any) -> Any:
        if self._find_storage is None:
            raise ValueError("it refers to data outside itself")
        return self._find_storage(described)


def _load_archive(data: bytes) -> Any:
    """What `torch.save` writes: a zip file with a pickle, and a member for each storage."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > len(data):
            raise ValueError("it is compressed")
        root = archive.namelist()[0].partition("/")[0]

        @functools.cache
        def storage(key: str, dtype: torch.dtype) -> Tensor:
            return _storage(archive.read(f"{root}/data/{key}"), dtype)

        stream = io.BytesIO(archive.read(f"{root}/data.pkl"))
        return _Unpickler(stream, lambda described: storage(described[2], described[1])).load()


def load_tensors(data: bytes, name: str) -> Any:
    """Floating-point tensors in plain containers, from `torch.save` or `pickle.dump`."""
    try:
        return _load_archive(data) if data.startswith(b"PK") else _Unpickler(io.BytesIO(data)).load()
    except UnsafePickleError as error:
        raise UnsafePickleError(f"its {name} member {error}") from None
    except Exception as error:  # a damaged pickle fails in any number of ways
        raise BadRowError(f"has a damaged {name} member ({str(error)[:100] or type(error).__name__})") from None
