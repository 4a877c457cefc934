"""Every objective, and generation, on rows with media."""

import functools

import pytest
import torch
import torch.nn.functional as F

from bridge.models.language.generation.requests import Prompt
from bridge.models.nemotron_omni import tiny
from bridge.toys import write_rows
from bridge.training.evaluation import evaluate
from bridge.training.export import export, generate
from bridge.training.sampling import Request
from bridge.training.task import create_task
from harness.docs import run_bridge
from harness.image_text import write_image_text
from harness.marks import slow
from harness.omni import at_start, load_image_text, processed, read_chats, write_tower
from harness.runs import assert_same_run, column

# Of the generated rows: 0 is text, 1 an image and a clip, 3 a video, 4 and 10 two images, and 5 and 11 a clip.
ROWS = {"llava": (4, 0, 10), "gemma3": (4, 0, 10), "qwen2_5_vl": (4, 0, 3), "qwen2_audio": (5, 0, 11)}
WRONG = {"role": "assistant", "content": "No idea."}


def chats_for(kind):
    chats = read_chats(tiny.tiny_files() / "mixed.jsonl")
    return [chats[row] for row in ROWS.get(kind, (1, 0, 3))]


@pytest.fixture(scope="module")
def media(configure, toy_model, tmp_path_factory):
    files = tiny.tiny_files()

    @functools.cache
    def model(kind):
        if kind == "composed":
            towers = {"model.vision": "siglip", "model.audio": "whisper"}
            folders = {key: write_tower(tmp_path_factory.mktemp(name), name) for key, name in towers.items()}
            return folders | {"model.source": toy_model("llama")}
        is_written = kind in ("llava", "nemotron")
        return {"model.source": files / kind if is_written else write_image_text(tmp_path_factory.mktemp(kind), kind)}

    @functools.cache
    def rows(kind, are_pairs):
        pairs = [{"prompt": [asked], "chosen": [reply], "rejected": [WRONG]} for asked, reply in chats_for(kind)]
        chats = [{"messages": chat} for chat in chats_for(kind)]
        return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", pairs if are_pairs else chats)

    def config(kind, objective="sft", changes=None):
        data = {"data.train": rows(kind, objective in ("dpo", "kto")), "data.media_root": files}
        settings = model(kind) | data | {"objective": objective, "train.batch_size": 3, "train.steps": 2}
        return configure(settings | (changes or {}), recipe="omni" if kind in ("nemotron", "composed") else "vlm")

    return config


def log_probability(model, processor, chat):
    inputs = processed(processor, [chat], tiny.tiny_files())
    return -model(**inputs, use_cache=False).loss * (inputs["labels"] >= 0).sum()


@pytest.mark.parametrize("kind", ["llava", "nemotron", slow("qwen2_5_vl"), slow("qwen2_5_omni")])
def test_dpo_equals_a_plain_loop(media, run, kind):
    config = media(kind, "dpo", {"model.freeze": [], "optimizer.lr": 1e-4})
    model, processor = load_image_text(config.model.source)
    sides = [[chat, [chat[0], WRONG]] for chat in chats_for(kind)]

    def margins():
        return torch.stack(
            [log_probability(model, processor, a) - log_probability(model, processor, b) for a, b in sides]
        )

    reference = margins().detach()
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer.lr, weight_decay=0.0)
    losses, norms = [], []
    for _ in range(2):
        loss = -F.logsigmoid(config.dpo.beta * (margins() - reference)).mean()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    steps = run(config)
    assert column(steps) == pytest.approx(losses, abs=1e-4)
    assert column(steps, "grad_norm") == pytest.approx(norms, rel=1e-3)


def test_pairs_with_media_survive_sharding(media, tmp_path):
    config = media("llava", "dpo")
    run_bridge(
        "prepare",
        config.data.train,
        str(tmp_path / "shards"),
        "--recipe",
        "vlm",
        f"data.media_root={config.data.media_root}",
    )
    sharded = media("llava", "dpo", {"data.train": tmp_path / "shards", "data.media_root": None})
    assert create_task(sharded).dataset.train.fingerprint == create_task(config).dataset.train.fingerprint


@pytest.mark.parametrize(
    "kind", ["qwen2_5_vl", "nemotron", *map(slow, ["llava", "gemma3", "qwen2_audio", "qwen2_5_omni"])]
)
def test_a_batch_of_replies_equals_transformers_one_by_one(media, kind):
    config = media(kind)

    def look(state):
        rows = state.task.rows(1)
        sequences = [rows[place].sequences[0] for place in range(len(rows))]
        prompts = [Prompt(sequence.window(0, sequence.prompt_length), "a row") for sequence in sequences]
        replies = state.task.generator(state.model[0], state.runtime)(prompts, 5, 0.0)
        return [reply.tokens for (reply,) in replies], state.task.encoder_in_use.placeholder_tokens

    replies, banned = at_start(config, look)
    model, processor = load_image_text(config.model.source)
    for chat, reply in zip(chats_for(kind), replies, strict=True):
        inputs = processed(processor, [chat], tiny.tiny_files())
        start, shape = int((inputs.pop("labels")[0] >= 0).nonzero()[0]), inputs["input_ids"].shape
        inputs = {name: value[:, :start] if value.shape == shape else value for name, value in inputs.items()}
        assert reply == model.generate(**inputs, max_new_tokens=5, suppress_tokens=banned)[0, start:].tolist()


OBJECTIVES = {
    "dpo": {"lora.rank": 2},
    "kto": {},
    "grpo": {"grpo.rewards": "harness.omni:byte_sum", "grpo.group_size": 2, "grpo.max_new_tokens": 4, "grpo.beta": 0.1},
    "distill": {"distill.on_policy": 1, "distill.max_new_tokens": 4},
    "sft": {"eval.metrics": "exact", "eval.max_new_tokens": 4},
}
QUICK = {("llava", "grpo"), ("nemotron", "grpo"), ("llava", "kto"), ("composed", "distill"), ("nemotron", "sft")}
CASES = [(kind, objective) for kind in ("llava", "qwen2_5_omni", "nemotron", "composed") for objective in OBJECTIVES]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "objective"), [case if case in QUICK else slow(*case) for case in CASES])
def test_two_ranks_equal_one(media, run, tmp_path, kind, objective):
    changes = dict(OBJECTIVES[objective])
    if objective == "distill":
        run(taught := media(kind, changes={"train.steps": 1, "optimizer.lr": 1e-2}))
        export(taught.output, tmp_path / "teacher")
        changes["distill.teacher"] = tmp_path / "teacher"
    if objective == "sft":
        changes["data.validation"] = media(kind).data.train
    one = run(media(kind, objective, changes))
    assert_same_run(run(media(kind, objective, changes), ranks=2), one)
    assert all(norm > 0 for norm in column(one, "grad_norm"))
    assert objective != "sft" or any("exact" in name for name in one[-1])


@pytest.mark.parametrize("kind", ["composed", slow("llava"), slow("nemotron"), slow("qwen2_5_omni")])
def test_a_run_is_scored_and_answers_chats_with_media(media, run, kind):
    config = media(kind, changes={"checkpoint.every": 1})
    steps = run(config)
    scored = evaluate(config.output, config.data.train, ["loss"], step=1)
    assert scored.scores["loss"] == pytest.approx(steps[1]["loss"], abs=1e-4)

    image = tiny.tiny_files() / "media/4-0.png"
    chat = [{"role": "user", "content": [{"type": "image", "path": str(image)}, {"type": "text", "text": "?"}]}]
    in_bridge, in_transformers = generate(
        config.output, [chat, Request("?", (image,), max_new_tokens=4)], max_new_tokens=4
    )
    assert in_bridge == in_transformers
