"""Reads weights that were published quantised: by bitsandbytes, in gpt-oss's MXFP4, or in FP8 with scales by block."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bridge.errors import ModelError
from bridge.nn.nf4 import bitsandbytes_functions
from bridge.nn.pieces import Piece, Shape
from bridge.nn.weights import StoredWeights

_METHODS = ("bitsandbytes", "mxfp4", "fp8")
_STATE = ".quant_state.bitsandbytes__"
_STATE_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_INT8_RANGE = 127
# MXFP4's values have a sign, two bits of exponent and one of mantissa. Runs of 32 share a power of two.
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
_MXFP4_RUN_BYTES = 16


def method_of(settings: object, name: str) -> str:
    """Takes a `quantization_config`, and refuses a kind that cannot be read."""
    method = None
    if isinstance(settings, Mapping):
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        method = settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)
        if method == "fp8" and not settings.get("weight_block_size"):
            method = "fp8 without blocks"
    if method not in _METHODS:
        raise ModelError(
            f"{name} is quantised by {method or 'an unknown method'}. Bridge reads bitsandbytes, MXFP4 and block FP8. "
            "Train the unquantised model, with lora.rank and model.quantize=nf4 to save memory."
        )
    return str(method)


def _powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _E8M0_BIAS)


class Dequantised(StoredWeights):
    """The tensors that the unquantised model would store. One at a time is restored, when it is read."""

    def __init__(self, stored: StoredWeights, settings: Mapping[str, Any]) -> None:
        self.name = stored.name
        self.shapes = dict(stored.shapes)
        self._stored = stored
        self._restorers: dict[str, Callable[[], Tensor]] = {}
        self._restored = functools.lru_cache(1)(self._restore)  # a fused layer may read one tensor in several pieces
        method = method_of(settings, self.name)
        for name in stored.shapes:
            try:
                self._plan(method, name, settings)
            except (KeyError, ValueError, TypeError, RuntimeError) as error:
                raise self._damaged(name, error) from None

    def _damaged(self, name: str, error: Exception) -> ModelError:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        return ModelError(f"{self.name}: {name} is not quantised as its config says ({reason}).")

    def _plan(self, method: str, name: str, settings: Mapping[str, Any]) -> None:
        if method == "bitsandbytes" and _STATE in name:
            self._plan_4_bits(name.partition(_STATE)[0], name)
        elif method == "bitsandbytes" and name.endswith(".SCB"):
            self._plan_8_bits(name.removesuffix(".SCB"))
        elif method == "mxfp4" and name.endswith("_blocks"):
            self._plan_mxfp4(name.removesuffix("_blocks"))
        elif method == "fp8" and name.endswith("_scale_inv"):
            self._plan_fp8(name.removesuffix("_scale_inv"), tuple(settings["weight_block_size"]))

    def _offer(self, name: str, shape: Shape, restorer: Callable[[], Tensor], *consumed: str) -> None:
        for part in consumed:
            self.shapes.pop(part, None)
        self.shapes[name] = shape
        self._restorers[name] = restorer

    def _plan_4_bits(self, name: str, state_name: str) -> None:
        stored = self._stored
        described = json.loads(stored.tensor(state_name).numpy().tobytes())
        parts = [state_name, *(f"{name}.{part}" for part in _STATE_PARTS if f"{name}.{part}" in stored.shapes)]

        def restorer() -> Tensor:
            functions = bitsandbytes_functions()
            items = {part.removeprefix(f"{name}."): stored.tensor(part) for part in parts}
            state = functions.QuantState.from_dict(items, device=torch.device("cpu"))
            codes = stored.tensor(name).view(torch.uint8).view(-1, 1)
            # The library's kernel takes the sizes on trust.
            if 2 * len(codes) < state.shape.numel() or state.absmax.numel() * state.blocksize < state.shape.numel():
                raise ValueError(f"it has too few values for the shape {tuple(state.shape)}")
            state.dtype = torch.float32
            return functions.dequantize_4bit(codes, state)

        self._offer(name, tuple(map(int, described["shape"])), restorer, *parts)

    def _plan_8_bits(self, layer: str) -> None:
        stored = self._stored
        name = f"{layer}.weight"

        def restorer() -> Tensor:
            return stored.tensor(name).float() * (stored.tensor(f"{layer}.SCB")[:, None] / _INT8_RANGE)

        self._offer(name, stored.shapes[name], restorer, f"{layer}.SCB", f"{layer}.weight_format")

    def _plan_mxfp4(self, name: str) -> None:
        stored = self._stored
        experts, outputs, runs, run_bytes = stored.shapes[f"{name}_blocks"]
        if stored.shapes[f"{name}_scales"] != (experts, outputs, runs) or run_bytes != _MXFP4_RUN_BYTES:
            raise ValueError("its scales do not fit its blocks")
        shape = (experts, 2 * run_bytes * runs, outputs)

        def restorer() -> Tensor:
            magnitudes = torch.tensor(_E2M1_MAGNITUDES)
            table = torch.cat([magnitudes, -magnitudes])
            stack = torch.empty(shape, dtype=torch.bfloat16)  # which holds every value exactly
            pairs = zip(stored.tensor(f"{name}_blocks"), stored.tensor(f"{name}_scales"), strict=True)
            for expert, (blocks, exponents) in enumerate(pairs):
                codes = torch.stack([blocks & 0x0F, blocks >> 4], dim=-1).flatten(-2)
                stack[expert] = (table[codes.int()] * _powers_of_two(exponents)[..., None]).flatten(1).T
            return stack

        self._offer(name, shape, restorer, f"{name}_blocks", f"{name}_scales")

    def _plan_fp8(self, name: str, block: Shape) -> None:
        stored = self._stored
        *_, rows, columns = stored.shapes[name]
        block_rows, block_columns = block

        def restorer() -> Tensor:
            scales = stored.tensor(f"{name}_scale_inv")
            scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
            by_row = scales.repeat_interleave(block_rows, dim=-2)[..., :rows, :]
            return stored.tensor(name).float() * by_row.repeat_interleave(block_columns, dim=-1)[..., :columns]

        layer = name.removesuffix(".weight")
        of_activations = f"{layer}.input_scale", f"{layer}.activation_scale"
        self._offer(name, stored.shapes[name], restorer, f"{name}_scale_inv", *of_activations)

    def _restore(self, name: str) -> Tensor:
        try:
            return self._restorers[name]()
        except (KeyError, ValueError, TypeError, RuntimeError) as error:
            raise self._damaged(name, error) from None

    def read(self, piece: Piece) -> Tensor:
        if piece.name in self._restorers:
            return self._restored(piece.name)[piece.box]
        values = self._stored.read(piece)
        if values.is_floating_point() and values.element_size() == 1:
            raise self._damaged(piece.name, KeyError(f"{piece.name}_scale_inv"))
        return values

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._stored.fingerprint
