"""One sample's members in a latent shard: ours, of safetensors and JSON, or Megatron-Bridge's pickles."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from bridge.data.rows import BadRowError
from bridge.diffusion.data.examples import Caption, Clip, Conditions
from bridge.diffusion.data.pickles import load_tensors
from bridge.errors import DataError

LATENT_FORMAT = 1
FIELDS = ("json", "safetensors", "pth", "pickle")
MAX_MEMBER_BYTES = 1 << 30
MAX_MAGNITUDE = 1000


def _tensors(clip: Clip) -> dict[str, Tensor]:
    """A clip's tensors, by their names in the safetensors member."""
    conditions = clip.conditions
    named = {"latents": clip.latents, **vars(clip.caption), "image_features": conditions.image_features}
    named |= {f"reference.{number}": latents for number, latents in enumerate(conditions.references)}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def write_members(clip: Clip) -> dict[str, bytes]:
    """The contents of a clip's members in a shard, by their suffix."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in _tensors(clip).items()}
    return {
        "json": json.dumps({"format": LATENT_FORMAT, **clip.metadata}).encode(),
        "safetensors": safetensors.torch.save(tensors),
    }


def _metadata(members: Mapping[str, bytes]) -> dict[str, Any]:
    try:
        return {**json.loads(members.get("json", b"{}"))}
    except (ValueError, TypeError, RecursionError):
        raise BadRowError("has a json member that is not a JSON object") from None


def _floats(value: Any, what: str, *ranks: int) -> Tensor:
    """Requires a floating-point tensor with one of these numbers of axes, after dropping leading axes of size 1."""
    if isinstance(value, Tensor) and value.is_floating_point():
        while value.ndim > max(ranks) and len(value) == 1:
            value = value[0]
        if value.ndim in ranks and value.numel():
            return value
    found = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise BadRowError(f"has {found} as its {what}, not floating-point values with {ranks[0]} axes")


def _own(members: Mapping[str, bytes], metadata: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors of a sample that Bridge wrote."""
    version = metadata.get("format")
    if version is None:
        raise BadRowError("has no json member that states its format")
    if version != LATENT_FORMAT:
        raise DataError(f"its samples have format {version}, and this Bridge reads {LATENT_FORMAT}. Upgrade Bridge")
    try:
        return safetensors.torch.load(members["safetensors"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise BadRowError(f"has a damaged safetensors member ({error})") from None


def _conditions(tensors: Mapping[str, Tensor]) -> Conditions:
    count = sum(name.startswith("reference.") for name in tensors)
    references = tuple(_floats(tensors.get(f"reference.{n}"), f"reference {n}", 4).float() for n in range(count))
    features = tensors.get("image_features")
    return Conditions(references, None if features is None else _floats(features, "image features", 2).float())


def _pickled(members: Mapping[str, bytes], standardise: Callable[[Tensor], Tensor]) -> tuple[Tensor, Any, Any]:
    """The latents, the text and any pooled text of a sample that Megatron-Bridge wrote."""
    latents = load_tensors(members["pth"], "pth")
    text = load_tensors(members["pickle"], "pickle")
    latents = _floats(latents, "latents", 4, 3)
    if latents.ndim == 3:  # an image for FLUX, as the autoencoder gave it
        latents = standardise(latents[:, None])
    if not isinstance(text, dict):
        return latents, text, None
    pooled = text.get("pooled_prompt_embeds", text.get("clip_embeds"))
    return latents, text.get("prompt_embeds", text.get("t5_embeds")), pooled


def read_members(members: Mapping[str, bytes], standardise: Callable[[Tensor], Tensor], origin: str) -> Clip:
    """The clip in a sample's members, in fp32. `standardise` is for latents that were stored without it."""
    metadata = _metadata(members)
    conditions = Conditions()
    if "safetensors" in members:
        tensors = _own(members, metadata)
        latents = _floats(tensors.get("latents"), "latents", 4)
        text = tensors.get("text")
        pooled = tensors.get("pooled")
        conditions = _conditions(tensors)
    elif "pth" in members and "pickle" in members:
        latents, text, pooled = _pickled(members, standardise)
    else:
        raise BadRowError("holds no latents: it needs a safetensors member, or a pth and a pickle member")
    pooled = None if pooled is None else _floats(pooled, "pooled text", 1).float()
    return Clip(latents.float(), Caption(_floats(text, "text", 2).float(), pooled), metadata, origin, conditions)


def check_values(clip: Clip) -> None:
    """Refuses a clip whose values show that its encoding failed."""
    if not all(torch.isfinite(tensor).all() for tensor in _tensors(clip).values()):
        raise BadRowError("holds NaN or infinite values")
    largest = max(float(latents.abs().max()) for latents in (clip.latents, *clip.conditions.references))
    if largest > MAX_MAGNITUDE:
        raise BadRowError(f"has a latent of magnitude {largest:,.0f}; above {MAX_MAGNITUDE:,} its encoding has failed")
