"""Generation in transformers' own modules, by the library's `generate` and whichever cache the model has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from bridge.models.language.as_is.attention import own_attention
from bridge.models.language.as_is.probe import text_examples
from bridge.models.language.as_is.stand_in import SampledProducts, stand_in_for
from bridge.models.language.generation.requests import Reply, Rules
from bridge.nn.seeding import seeded

_PROBED_TOKENS = 2
# Of the largest logit, as when packing is probed.
_TOLERANCE = 2e-4


def pad_left(rows: Sequence[Tensor]) -> Tensor:
    """Stacks rows of different lengths, with zeros before the shorter ones."""
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_side="left")


def padded_inputs(rows: Sequence[Tensor], argument: str = "input_ids") -> dict[str, Tensor]:
    """The model's arguments for rows that are padded on the left."""
    mask = pad_left([torch.ones(len(row), dtype=torch.long, device=row.device) for row in rows])
    return {argument: pad_left(rows), "attention_mask": mask}


def cache_options(model: Any) -> dict[str, bool]:
    """Turns the cache off for a hybrid cut to layers without attention, where transformers keeps its length."""
    kinds = getattr(model.config.get_text_config(), "layers_block_type", None)
    lacks_attention = kinds and set(kinds) <= {"linear_attention", "mamba", "mlp", "moe"}
    return {"use_cache": False} if lacks_attention else {}


def generate_tokens(
    model: Any, inputs: dict[str, Any], max_new_tokens: int, stop_tokens: list[int], **options: Any
) -> Tensor:
    """Calls transformers' `generate`, with any further `options` of its own. Returns the prompts and their replies."""
    return model.generate(
        **inputs,
        **cache_options(model),
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_tokens or None,
        pad_token_id=stop_tokens[0] if stop_tokens else 0,
        **options,
    )


@contextmanager
def _as_published(model: Any) -> Iterator[None]:
    """Runs the model with its own attention, uncompiled, and without sampling defaults such as a repetition penalty."""
    defaults = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        with own_attention(model), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        model.generation_config = defaults


def _generate(
    model: Any, inputs: dict[str, Any], choose: Callable[[Tensor], Tensor], tokens: int, stop_tokens: list[int]
) -> None:
    """Generates with Bridge's own sampling: `choose` gets each step's logits, and gives the tokens to go on with."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    with _as_published(model):
        generate_tokens(model, inputs, tokens, stop_tokens, logits_processor=[force], synced_gpus=False)


def padded_replies(model: Any, inputs: dict[str, Any], seeds: list[tuple[int, ...]], rules: Rules) -> list[Reply]:
    """A reply to each row of a left-padded batch."""
    steps: list[Tensor] = []

    def choose(logits: Tensor) -> Tensor:
        steps.append(rules.draw(logits, seeds, len(steps)))
        return steps[-1]

    _generate(model, inputs, choose, rules.max_new_tokens, rules.stop_tokens)
    return [rules.reply_of(tokens) for tokens in torch.stack(steps, dim=1).tolist()]


def _first_logits(model: Any, rows: Sequence[Tensor]) -> Tensor:
    """The logits of the first few steps, when each row goes on by repeating its own first token."""
    steps: list[Tensor] = []

    def choose(logits: Tensor) -> Tensor:
        steps.append(logits.clone())
        return torch.stack([row[0] for row in rows])

    _generate(model, padded_inputs(rows), choose, _PROBED_TOKENS, [])
    return torch.stack(steps, dim=1)


@torch.no_grad()
def ignores_left_padding(model: Any) -> bool:
    """Whether prompts of different lengths may share a batch. Probed on a stand-in, so `model` needs no values."""
    config = model.config.get_text_config()
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return False  # these rotations follow from the batch's longest row, but only in rows longer than the probe's
    try:
        with seeded(0):
            stand_in = stand_in_for(model, seed=0)
            rows = text_examples(stand_in).tokens
            with SampledProducts():
                together = _first_logits(stand_in, rows)
                apart = torch.cat([_first_logits(stand_in, [row]) for row in rows])
    except Exception:  # the model's own code. Any real fault shows again when it generates
        return False
    return bool((together - apart).abs().max() <= _TOLERANCE * apart.abs().max())
