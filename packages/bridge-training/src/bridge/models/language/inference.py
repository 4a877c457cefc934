"""Runs a model in plain transformers: to sample from it, and as the reference for `bridge verify`."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.data.encoder import Encoder, Sequence
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError
from bridge.models.language.generation.padded import generate_tokens, ignores_left_padding, padded_inputs
from bridge.training.sampling import Request

_ROWS_PER_BATCH = 32


@torch.no_grad()
def sequence_loss(model: Any, sequence: Sequence, **inputs: Any) -> Tensor:
    """The summed loss of one sequence on its own."""
    tokens = torch.from_numpy(sequence.tokens).to(model.device)
    trained = torch.from_numpy(sequence.trained).to(model.device)
    logits = model.eval()(input_ids=tokens[None].long(), **inputs, use_cache=False).logits[0, :-1]
    return F.cross_entropy(logits[trained[1:]].double(), tokens[trained].long(), reduction="sum")


def _prompt_tokens(encoder: Encoder, request: Request) -> list[int]:
    try:
        return encoder.prompt(request.prompt)
    except BadRowError as error:
        raise ConfigError(f"The prompt {error}.") from None


def replies(model: Any, tokenizer: Any, encoder: Encoder, requests: list[Request]) -> list[str]:
    """A reply to each request. Greedy ones are batched. A sampled one is written alone, so its seed decides it."""
    prompts = [_prompt_tokens(encoder, request) for request in requests]
    # A repetition penalty would count the padding as said.
    is_plain = model.generation_config.repetition_penalty in (None, 1.0)
    may_differ = is_plain and len(set(map(len, prompts))) > 1 and ignores_left_padding(model)
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for number in sorted(range(len(requests)), key=lambda number: len(prompts[number])):
        request = requests[number]
        room = _room(model, request, prompts[number])
        if request.temperature:
            alike[number].append(number)
        elif may_differ:
            alike[room, None].append(number)
        else:
            alike[room, len(prompts[number])].append(number)

    texts: dict[int, str] = {}
    for group in alike.values():
        for numbers in batched(group, _ROWS_PER_BATCH):
            batch = [prompts[number] for number in numbers]
            written = _continuations(model, tokenizer, encoder, requests[numbers[0]], batch)
            texts.update(zip(numbers, written, strict=True))
    return [texts[number] for number in range(len(requests))]


def continuation(model: Any, tokenizer: Any, encoder: Encoder, request: Request, ids: list[int], **inputs: Any) -> str:
    """The reply to one tokenised prompt. `inputs` are the model's further arguments, such as pixels."""
    return _continuations(model, tokenizer, encoder, request, [ids], **inputs)[0]


def _room(model: Any, request: Request, ids: list[int]) -> int:
    """The most tokens that the reply may have."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not positions:
        return request.max_new_tokens
    if len(ids) >= positions:
        raise ConfigError(f"The prompt has {len(ids):,} tokens, and the model has room for {positions:,}.")
    return int(min(request.max_new_tokens, positions - len(ids)))


@torch.no_grad()
def _continuations(
    model: Any, tokenizer: Any, encoder: Encoder, request: Request, prompts: list[list[int]], **inputs: Any
) -> list[str]:
    """Unlike generation in a run, this keeps the model's sampling defaults, as its users would."""
    own_stops = tokenizer.eos_token_id, model.generation_config.eos_token_id
    stops = sorted({token for own in own_stops for token in encoder.stop_tokens(own)})
    padded = padded_inputs([torch.tensor(ids, device=model.device) for ids in prompts])
    if request.seed is not None:
        torch.manual_seed(request.seed)
    sampling: dict[str, Any] = {"do_sample": False}
    if request.temperature:
        sampling = {"do_sample": True, "temperature": request.temperature}
    room = _room(model, request, prompts[0])
    output = generate_tokens(model.eval(), padded | inputs, room, stops, **sampling)
    prompt_length = padded["input_ids"].shape[1]
    written = output[:, prompt_length:].tolist()
    return [encoder.reply_text([token for token in tokens if token not in stops]) for tokens in written]
