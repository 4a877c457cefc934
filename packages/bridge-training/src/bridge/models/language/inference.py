"""Running a model in plain transformers: to sample from it, and as the reference for `bridge verify`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.data.encoder import Encoder, Sequence
from bridge.data.rows import BadRowError
from bridge.errors import ConfigError
from bridge.training.sampling import Request


@torch.no_grad()
def sequence_loss(model: Any, sequence: Sequence, **inputs: Any) -> Tensor:
    """The summed loss of one sequence on its own."""
    tokens, trained = (torch.from_numpy(values).to(model.device) for values in (sequence.tokens, sequence.trained))
    logits = model.eval()(input_ids=tokens[None].long(), **inputs, use_cache=False).logits[0, :-1]
    return F.cross_entropy(logits[trained[1:]].double(), tokens[trained].long(), reduction="sum")


@torch.no_grad()
def reply(model: Any, tokenizer: Any, encoder: Encoder, request: Request) -> str:
    try:
        ids = encoder.prompt(request.prompt)
    except BadRowError as error:
        raise ConfigError(f"The prompt {error}.") from None
    return continuation(model, tokenizer, encoder, request, ids)


def _cache_options(config: Any) -> dict[str, bool]:
    """transformers keeps a cache's length in its attention layers, and the first layers of a hybrid may have none."""
    kinds = getattr(config, "layers_block_type", None)
    lacks_attention = kinds and set(kinds) <= {"linear_attention", "mamba", "mlp", "moe"}
    return {"use_cache": False} if lacks_attention else {}


@torch.no_grad()
def continuation(model: Any, tokenizer: Any, encoder: Encoder, request: Request, ids: list[int], **inputs: Any) -> str:
    """`inputs` are the model's further arguments, such as pixels."""
    max_new_tokens, temperature = request.max_new_tokens, request.temperature
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or len(ids) + max_new_tokens
    if len(ids) >= room:
        raise ConfigError(f"The prompt has {len(ids):,} tokens, and the model has room for {room:,}.")
    own_stops = tokenizer.eos_token_id, model.generation_config.eos_token_id
    stops = sorted({token for own in own_stops for token in encoder.stop_tokens(own)})
    tokens = torch.tensor([ids], device=model.device)
    if request.seed is not None:
        torch.manual_seed(request.seed)
    output = model.eval().generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        **inputs,
        **_cache_options(model.config.get_text_config()),
        max_new_tokens=min(max_new_tokens, room - len(ids)),
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
        **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
    )
    return encoder.reply_text([token for token in output[0, len(ids) :].tolist() if token not in stops])
