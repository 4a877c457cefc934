"""Finds out how a model may be run, by running a stand-in for it: rows packed must give what they give apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bridge.assembly.spec import repeated_blocks
from bridge.errors import ModelError
from bridge.models.language.as_is.attention import use_bridge_attention
from bridge.models.language.as_is.balance import balance_weight, watch_routers
from bridge.models.language.as_is.passes import decoder_of, run_model
from bridge.models.language.as_is.restarts import restart_at_each_row
from bridge.models.language.as_is.rows import NotPackableError, OwnMasksError, RowBatch
from bridge.models.language.as_is.stand_in import SampledProducts, shorten, stand_in_for
from bridge.nn.loss import Finish
from bridge.nn.scoring import soft_capped
from bridge.nn.seeding import seeded
from bridge.nn.segments import SHORTEST_SHARE_OF_BATCH, Segments, similar_lengths

# Primes, and so is their sum: no other size in a model is likely to be mistaken for a number of tokens.
_LENGTHS = (5, 11, 7)
# Of the largest logit. Rounding gives about a hundredth of this, and a leak between rows a hundred times it.
_TOLERANCE = 2e-4
# Between two passes of one shape, which add in nearly the same order.
_SAME_SHAPE_TOLERANCE = 2e-5
# Rounding can tip a router that is near a tie, so a model gets several stand-ins.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Abilities:
    batching: Literal["packed", "padded", "alone"] = "padded"
    reason: str = ""
    """Why the model is not packed."""
    restarted: Mapping[str, float] = field(default_factory=dict)
    """The modules that must restart at each row, for `restart_at_each_row`."""
    finish: Finish | None = None
    """Set when the logits are one product and these steps, so that the fused head and loss can take their place."""
    has_routers: bool = False
    is_probed: bool = True
    """False when the stand-in could not run at all."""

    def batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """The rows that go through the model together."""
        numbers = list(range(len(lengths)))
        if self.batching == "packed":
            return [numbers]
        if self.batching == "alone":
            return [[number] for number in numbers]
        return list(similar_lengths(lengths, max(self.restarted.values(), default=SHORTEST_SHARE_OF_BATCH)))


@dataclass(frozen=True)
class Examples:
    """Rows of tokens, and the further arguments for some of them joined in a batch."""

    tokens: Sequence[Tensor]
    further: Callable[[list[int], Tensor], Mapping[str, Any]] = lambda numbers, joined: {}

    def logits(self, model: Any, numbers: list[int], is_packed: bool = False) -> list[Tensor]:
        lengths = tuple(len(self.tokens[number]) for number in numbers)
        rows = RowBatch(lengths, Segments.of(lengths) if is_packed else None)
        joined = rows.join([self.tokens[number] for number in numbers])
        return run_model(model, rows, {"input_ids": joined.to(model.device), **self.further(numbers, joined)})

    def apart(self, model: Any) -> list[Tensor]:
        return [self.logits(model, [number])[0] for number in range(len(self.tokens))]

    def together(self, model: Any, is_packed: bool) -> list[Tensor]:
        return self.logits(model, list(range(len(self.tokens))), is_packed)


def text_examples(model: Any) -> Examples:
    """Tokens from the middle of the vocabulary, since special ones stand at its ends."""
    middle = model.get_input_embeddings().weight.shape[0] // 3
    return Examples((middle + torch.arange(sum(_LENGTHS)) * 7 % 29).split(_LENGTHS))


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = _TOLERANCE) -> bool:
    joined = torch.cat(list(actual)).float()
    wanted = torch.cat(list(expected)).float()
    return joined.shape == wanted.shape and bool((joined - wanted).abs().max() <= tolerance * wanted.abs().max())


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


@torch.no_grad()
def sees_later_tokens(model: Any) -> bool:
    """Logits that are not finite show nothing. The first step finds those, and traces them to their source."""
    row = text_examples(model).tokens[1]
    changed = torch.cat([row[:6], row[6:] + 1])
    first, second = (logits[:6] for logits in Examples([row, changed]).apart(model))
    tolerance = _SAME_SHAPE_TOLERANCE if first.dtype == torch.float32 else 1e-2
    return bool(first.isfinite().all()) and not _agree([first], [second], tolerance)


def refuse_as_not_causal(name: str) -> ModelError:
    return ModelError(f"{name} lets tokens see later ones, so it is not a causal model.")


def _find_finish(model: Any, examples: Examples) -> Finish | None:
    """Has the output layer give known values, some large enough to meet any cap, and sees what becomes of them."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head._forward_hooks:
        return None
    known = torch.linspace(-100, 100, head.out_features)
    known[:2] = torch.tensor([2.0**-12, 2.0**24])
    shapes = []

    def substitute(module: Any, inputs: Any, output: Tensor) -> Tensor:
        shapes.append(output.shape)
        return known.expand_as(output).clone()

    with head.register_forward_hook(substitute):
        logits = examples.logits(model, [0])[0]
    if shapes != [(1, *logits.shape)]:
        return None
    # Seven digits are all that fp32 gave, and a setting has no more.
    scale = float(f"{logits[0, 0] / known[0]:.6g}")
    soft_cap = float(logits[0, 1]) if logits[0, 1] < scale * known[1] / 2 else None
    expected = soft_capped(known * scale, soft_cap).expand_as(logits)
    return Finish(None, scale, soft_cap) if torch.allclose(logits, expected, rtol=1e-5, atol=1e-6) else None


class _Counting(TorchFunctionMode):
    """Notes which modules number the tokens themselves, rather than use the positions that they are given."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens
        self.entered: list[nn.Module] = []
        self.modules: set[nn.Module] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.arange and len(result) == self._tokens:
            self.modules.update(self.entered)
        return result


def _modules_to_restart(model: Any, examples: Examples) -> dict[str, float]:
    """Those whose fault would show, and those whose fault might show only in rows far longer than the probe's."""
    mixers = [child for block in repeated_blocks(decoder_of(model)) for child in block.children()]
    counting = _Counting(len(examples.tokens[1]))
    with ExitStack() as watching:
        for mixer in mixers:
            watching.enter_context(mixer.register_forward_pre_hook(lambda module, _: counting.entered.append(module)))
            watching.enter_context(mixer.register_forward_hook(lambda module, *_: counting.entered.remove(module)))
        with counting:
            examples.logits(model, [1])
    # The gated delta rule, Mamba and short convolutions all have one.
    with_state = {mixer for mixer in mixers if any(isinstance(part, nn.Conv1d) for part in mixer.modules())}
    shares = {}
    for name, module in model.named_modules():
        if _depends_on_length(getattr(module, "rope_type", "")):
            shares[name] = 1.0
        elif module in with_state or module in counting.modules:
            shares[name] = SHORTEST_SHARE_OF_BATCH
    return shares


def _depends_on_length(rope: object) -> bool:
    """These rotations follow from the longest row in the batch, so only rows of equal length may share one."""
    return "dynamic" in str(rope) or "longrope" in str(rope)


def _has_routers(model: Any, examples: Examples) -> bool:
    """Whether there are any, and all give a logit for each token."""
    routers = watch_routers(model) if balance_weight(model) else []
    rows = RowBatch((len(examples.tokens[0]),), weights=torch.ones(1))
    try:
        run_model(model, rows, {"input_ids": examples.tokens[0][None]})
    except (RuntimeError, IndexError, AttributeError):
        return False
    return 0 < len(routers) == len(rows.imbalances)


def pack(model: Any, abilities: Abilities) -> None:
    """Readies a model to take packs."""
    use_bridge_attention(model)
    restart_at_each_row(model, abilities.restarted)


def _packs_exactly(model: Any, examples: Examples, apart: list[Tensor]) -> bool:
    """The second comparison finds a leak too faint for the first: it changes a word of the first row alone."""
    packed = examples.together(model, is_packed=True)
    first, *later = examples.tokens
    reworded = replace(examples, tokens=[torch.cat([first[:-1], first[-1:] + 1]), *later])
    if not _agree(packed, apart):
        return False
    return _agree(reworded.together(model, is_packed=True)[1:], packed[1:], _SAME_SHAPE_TOLERANCE)


def _try_packing(model: Any, padded: Abilities, examples: Examples, apart: list[Tensor]) -> Abilities:
    try:
        pack(model, padded)
        if _packs_exactly(model, examples, apart):
            return replace(padded, batching="packed")
        return replace(padded, reason="packed rows give other results than rows apart")
    except OwnMasksError as error:
        return replace(padded, batching="alone", reason=str(error))
    except NotPackableError as error:
        return replace(padded, reason=str(error))
    except Exception as error:  # whatever a model's own code raises when it meets a pack
        return replace(padded, reason=f"it fails on a pack ({_described(error)})")


def _probe_once(model: Any) -> Abilities | None:
    """None for a model that is not causal."""
    examples = text_examples(model)
    restarted = _modules_to_restart(model, examples)
    has_routers = _has_routers(model, examples)
    shorten(model)
    apart = examples.apart(model)
    if not all(logits.isfinite().all() for logits in apart):
        raise FloatingPointError("its logits are not finite")
    if sees_later_tokens(model):
        return None
    found = Abilities(
        batching="padded" if _agree(examples.together(model, is_packed=False), apart) else "alone",
        restarted=restarted,
        finish=_find_finish(model, examples),
        has_routers=has_routers,
    )
    return _try_packing(model, found, examples, apart)


def _stand_ins(model: Any) -> Iterator[Any]:
    return (stand_in_for(model, seed) for seed in range(_ATTEMPTS))


@torch.no_grad()
def probe(model: Any, name: str) -> Abilities:
    """`model` is left as it is, and need have no values."""
    found = None
    try:
        with seeded(0):
            for stand_in in _stand_ins(model):
                with SampledProducts():
                    found = _probe_once(stand_in) or found
                if found and found.batching == "packed":
                    break
    except Exception as error:  # the model's own code, which may want more of its weights than a stand-in has
        return Abilities("alone", f"it could not be probed ({_described(error)})", is_probed=False)
    if found is None:
        raise refuse_as_not_causal(name)
    return found


@torch.no_grad()
def probe_with_media(model: Any, abilities: Abilities, make_examples: Callable[[], Examples]) -> Abilities:
    """A model that packs text must also place the images of several rows, and number their tokens."""
    if abilities.batching != "packed":
        return abilities
    padded = replace(abilities, batching="padded")
    try:
        examples = make_examples()
        with seeded(0):
            for stand_in in _stand_ins(model):
                shorten(stand_in)
                with SampledProducts():
                    found = _try_packing(stand_in, padded, examples, examples.apart(stand_in))
                if found.batching == "packed":
                    return found
    except Exception as error:
        found = replace(padded, reason=f"it could not be probed ({_described(error)})")
    return replace(found, reason=f"with images, {found.reason}")
