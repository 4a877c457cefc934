"""Bridge's attention behind transformers' `AttentionInterface`.

A model asks for a mask over the whole pack, and gets a tiny tensor that carries the mask's rule instead. A layer
that computes with the mask, rather than hand it on, loses the rule, and so cannot be packed by mistake.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from bridge.models.language.as_is.passes import decoder_of
from bridge.models.language.as_is.rows import NotPackableError, OwnMasksError, current_rows
from bridge.nn.attention import attend, masked_attention
from bridge.nn.compiling import uncompiled
from bridge.nn.scoring import Scoring
from bridge.nn.segments import Segments

NAME = "bridge"
_RULE = "bridge_rule"
_OWN = "_bridge_replaced_attention"


@dataclass
class _Rule:
    """Which keys a query sees."""

    dense: Callable[..., Tensor | None]
    """transformers' own mask, for any run of tokens."""
    is_plain: bool
    """Causal, with at most a window or chunks. Otherwise there is more, such as images that see themselves whole."""
    window: int | None = None
    chunk: int | None = None
    packed: Segments | None = None
    """With a plain rule and packed rows: the runs of tokens that attend within themselves."""
    _masks: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def visible(self, start: int, length: int) -> Tensor:
        """[lines, length, length], for the row that begins at `start`. Every layer asks."""
        offset = 0 if self.is_plain else start
        if (offset, length) not in self._masks:
            mask = self.dense(q_length=length, kv_length=length, q_offset=offset, kv_offset=offset)
            assert mask is not None  # it is never allowed to skip the mask
            self._masks[offset, length] = mask[:, 0]
        return self._masks[offset, length]


def _mask(
    *,
    batch_size: int,
    mask_function: Callable[..., Tensor],
    allow_is_causal_skip: bool = False,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **_: Any,
) -> Tensor:
    dense = partial(
        sdpa_mask,
        batch_size=batch_size,
        mask_function=mask_function,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    rule = _Rule(dense, is_plain=allow_is_causal_skip)
    if rule.is_plain and local_size is not None:
        # The first token of a chunk does not see the one before it, and in a sliding window it does.
        line, query, key = torch.tensor([0, local_size, local_size - 1])
        if mask_function(line, line, query, key):
            rule.window = local_size
        else:
            rule.chunk = local_size
    rows = current_rows()
    if rule.is_plain and rows and rows.segments:
        rule.packed = _in_chunks(rows.segments, rule.chunk)
    carrier = torch.zeros(1, 1, 1, 1, device=device)
    setattr(carrier, _RULE, rule)
    return carrier


def _rule_of(mask: Tensor | None) -> _Rule | None:
    """Gemma 4 hands on a slice of the mask that keeps every query."""
    sliced = getattr(mask, "_base", None)
    return getattr(mask if sliced is None else sliced, _RULE, None)


def _in_chunks(segments: Segments, chunk: int | None) -> Segments:
    # Qwen2-MoE asks for a mask with a window of 0, which no layer uses.
    if not chunk or max(segments.lengths) <= chunk:
        return segments
    lengths = [min(chunk, length - start) for length in segments.lengths for start in range(0, length, chunk)]
    return Segments.of(lengths).to(segments.ids.device)


def _require_known(further: dict[str, Any]) -> None:
    """A value for each pair of tokens or for each head may change the scores, perhaps only in long rows."""
    if further.get("indices") is not None:
        raise OwnMasksError("its layers choose their own keys")
    for name, value in further.items():
        if isinstance(value, Tensor) and value.ndim > 2 and name != "position_ids":
            raise NotPackableError(f"its attention takes {name}, which Bridge's does not")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **further: Any,
) -> tuple[Tensor, None]:
    """From [lines, heads, tokens, size] to [lines, tokens, heads, size]."""
    scoring = Scoring(scaling, softcap, s_aux)
    # A compiled block cannot ask for the current rows. It needs to only in a part that has left the graph anyway.
    rule = getattr(attention_mask, _RULE, None) if torch.compiler.is_compiling() else None
    if rule is None or rule.packed is None or dropout:
        return _any_attention(query, key, value, attention_mask, scoring, dropout, further), None
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    output = attend(query, key, value, rule.packed, window=rule.window, scoring=scoring)
    return output.unsqueeze(0), None


@uncompiled
def _any_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scoring: Scoring,
    dropout: float,
    further: dict[str, Any],
) -> Tensor:
    """For packed or padded rows, under any rule."""
    rule = _rule_of(attention_mask)
    if rule is None or key.shape[2] != query.shape[2]:
        raise OwnMasksError("its layers make their own attention masks")
    _require_known(further)
    lines, _, width, _ = query.shape
    rows = current_rows()
    packed = rows.segments if rows else None
    segments = packed or Segments.of([width] * lines).to(query.device)
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))

    if rule.is_plain and not dropout:
        output = attend(query, key, value, _in_chunks(segments, rule.chunk), window=rule.window, scoring=scoring)
        return output.unflatten(0, (lines, width))

    if rows and not packed and not rule.is_plain:
        raise NotPackableError("a layer that restarts at each row has a mask that is not causal")
    outputs = []
    queries, keys, values = (x.split(segments.lengths) for x in (query, key, value))
    starts = list(accumulate(segments.lengths, initial=0))
    for number, length in enumerate(segments.lengths):
        masks = rule.visible(starts[number] if packed else 0, length)
        visible = masks[0 if packed or rule.is_plain else number]
        outputs.append(masked_attention(queries[number], keys[number], values[number], visible, scoring, dropout))
    return torch.cat(outputs).unflatten(0, (lines, width))


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


def _attention_configs(model: Any) -> list[Any]:
    """Those of the decoder, and of wherever its masks are made. Towers keep their own attention."""
    configs = (getattr(module, "config", None) for module in (model, model.base_model, *decoder_of(model).modules()))
    return list({id(config): config for config in configs if hasattr(config, "_attn_implementation_internal")}.values())


def use_bridge_attention(model: Any) -> None:
    configs = _attention_configs(model)
    if not hasattr(model, _OWN):
        setattr(model, _OWN, [config._attn_implementation_internal for config in configs])
    for config in configs:
        config._attn_implementation_internal = NAME  # the public setter would reach the towers too


@contextmanager
def own_attention(model: Any) -> Iterator[None]:
    """Gives a model back the attention that it came with, which can read a cache."""
    if not hasattr(model, _OWN):
        yield
        return
    for config, own in zip(_attention_configs(model), getattr(model, _OWN), strict=True):
        config._attn_implementation_internal = own
    try:
        yield
    finally:
        use_bridge_attention(model)
