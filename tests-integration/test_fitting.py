"""The memory estimate, what is chosen from it, and the advice when a run does not fit."""

import json
import shlex
import shutil

import pytest

from benchmarks import fit, memory
from bridge.errors import ConfigError
from bridge.models.language.tiny import tiny_files, write_rows
from bridge.training.check import check
from bridge.training.checkpoint.folder import RunFolder
from bridge.training.fitting import GIB, out_of_memory_advice
from bridge.training.overrides import override, read_yaml
from bridge.training.recipes import load_config
from bridge.training.runtime import hardware
from harness.counting import counted_peaks
from harness.docs import blocks, run_bridge, run_page
from harness.marks import slow
from harness.runs import assert_same_run

GUIDE = "docs/large-models.md"
QUICK = ("NF4, adapters on experts",)


@pytest.mark.parametrize("case", [case if case in QUICK else slow(case) for case in memory.TENSOR_CASES])
def test_the_estimate_is_within_a_tenth_of_the_counted_peak(workers, need_devices, tmp_path, case):
    config, ranks = memory.tensor_case(case, tmp_path)
    need_devices(ranks)
    peak = max(peaks["training"] for peaks in workers.run(ranks, counted_peaks, config))
    assert memory.estimated_tensor_bytes(config, ranks) == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    "changes",
    [{"lora.rank": 1, "lora.targets": "q_proj"}, slow({}), slow({"lora.rank": 1, "model.backend": "transformers"})],
)
def test_no_rank_of_a_sharded_run_ever_holds_the_model(configure, toy_model, workers, need_devices, tmp_path, changes):
    need_devices(3)
    source = toy_model(hidden_size=128, intermediate_size=384, num_hidden_layers=8)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}] * 3)
    settings = {"model.source": source, "data.train": rows, "train": {"steps": 1, "batch_size": 3}}
    settings |= {"parallel.shard": True, "model.recompute": True} | changes
    two, three = (workers.run(ranks, counted_peaks, configure(settings)) for ranks in (2, 3))
    weights = (source / "model.safetensors").stat().st_size
    for moment, copies in {"loading": 3, "training": 4}.items():  # Adam's two moments, and then the gradients
        whole = weights if changes else copies * weights
        assert max(rank[moment] for rank in two) < whole
        # The blocks that are gathered take the same on any number of ranks, and all else is divided.
        saved = min(rank[moment] for rank in two) - max(rank[moment] for rank in three)
        assert saved > 0.9 * (whole / 2 - whole / 3)


def test_4_bit_weights_are_never_held_in_full(configure, toy_model):
    source = toy_model(hidden_size=128, intermediate_size=384, num_hidden_layers=12)
    config = configure({"model.source": source, "lora.rank": 1, "model.quantize": "nf4", "train.batch_size": 1})
    peaks = counted_peaks(override(config, {"train.steps": 1}))
    assert peaks["loading"] < 0.25 * (source / "model.safetensors").stat().st_size


@pytest.mark.parametrize("case", [fit.CASES[0], *map(slow, fit.CASES[1:])], ids=lambda case: case.model)
def test_released_models_fit_their_cards(tmp_path, case):
    plan, _ = fit.plan(case, tmp_path / "model")
    assert plan.total <= case.gpu_memory * GIB


@pytest.fixture(scope="module")
def eight_billion(tmp_path_factory):
    """The arguments for Qwen3-8B's shape, on rows of about 2,000 tokens."""
    folder = tmp_path_factory.mktemp("8b")
    fit.write_shape("Qwen3-8B", folder / "model")
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "Go", "completion": "a" * 2000}] * 64)
    return [f"model.source={folder / 'model'}", f"data.train={rows}", "train.batch_size=64"]


@pytest.mark.parametrize(
    ("card", "given", "advised"),
    [
        ("--gpu-memory 48 --nproc 8", "", "parallel.shard=true"),
        ("--gpu-memory 12", "", "lora.rank=16 model.quantize=nf4"),
        slow("--gpu-memory 24", "lora.rank=8 model.recompute=false", "model.recompute=auto"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_settings_that_do(eight_billion, capsys, card, given, advised):
    command = ["check", "sft", *eight_billion, *given.split(), *card.split(), "--json"]
    with pytest.raises(ConfigError, match=rf"needs about .* It would fit with:\n  {advised}  \("):
        run_bridge(*command)
    report = json.loads(capsys.readouterr().out)
    assert (report["device"], report["precision"], report["gpu"]["fits"]) == ("cuda", "bf16", False)
    for remedy in report["gpu"]["remedies"]:
        run_bridge(*command, *shlex.split(remedy))


def test_a_smaller_card_gets_leaner_settings_and_given_ones_stay(eight_billion):
    def chosen(gpu_memory, *settings):
        config = load_config("sft", [*eight_billion, "lora.rank=16", *settings])
        return check(config, samples=0, gpu_memory=gpu_memory).gpu.chosen

    assert chosen(80) == {"model.recompute": False, "train.micro_batch_tokens": 8192}
    assert chosen(24)["model.recompute"] == "keep_attention"
    assert chosen(18.5)["model.offload"] is True
    assert chosen(24, "model.recompute=true", "train.micro_batch_tokens=4096") == {}


def test_training_takes_what_the_free_memory_allows_and_gives_the_same_run(configure, run, monkeypatch):
    roomy = run(configure())
    resolve = hardware.resolve

    def as_on_a_gpu(config, parameter_count):
        resolved, notices = resolve(config, parameter_count)
        left = {"model.recompute": config.model.recompute, "train.micro_batch_tokens": config.train.micro_batch_tokens}
        return override(resolved, left), notices

    monkeypatch.setattr(hardware, "resolve", as_on_a_gpu)
    monkeypatch.setattr(hardware, "free_gpu_memory", lambda: GIB)
    config = configure({"model.recompute": "auto"})
    assert_same_run(run(config), roomy)
    used = read_yaml(RunFolder(config.output).config)
    assert (used.model.recompute, used.model.offload, used.train.micro_batch_tokens) == (True, True, 512)


def test_running_out_of_memory_gives_the_same_advice(eight_billion, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_memory", lambda: 48 * GIB)
    with hardware.planning_for_gpu():
        advice = out_of_memory_advice(load_config("sft", eight_billion), 8)
    assert advice.startswith("The GPU is out of memory. It would fit with:\n  parallel.shard=true  (about")


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf")])
def test_a_card_has_a_size(configure, size):
    with pytest.raises(ConfigError, match="--gpu-memory takes"):
        check(configure(), gpu_memory=size)


def test_the_guide_trains_toys(toy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny_files(), tmp_path / "work"))
    toys = {"Qwen/Qwen3-8B": "model train.steps=1", "Qwen/Qwen3-30B-A3B": f"{toy_model('qwen3_moe')} train.steps=1"}
    assert run_page(GUIDE, toys | {" --nproc 8": ""}, skip=("uv run",)) == 8


@pytest.mark.slow
def test_the_guides_commands_fit_at_their_real_shapes(eight_billion, tmp_path):
    lines = "".join(blocks(GUIDE, "sh")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line)[2:] for line in lines if "model.source=Qwen/" in line]
    assert len(commands) == 6
    for number, (recipe, source, _, *rest) in enumerate(commands):
        fit.write_shape(source.removeprefix("model.source=Qwen/"), tmp_path / str(number))
        card = [] if "--gpu-memory" in rest else ["--gpu-memory", "80"]
        run_bridge("check", recipe, *eight_billion, f"model.source={tmp_path / str(number)}", *rest, *card)


# By the end of a source's name: its shape, and the tokens of its usual largest sample.
SHAPES = {
    "BAGEL-7B-MoT": ("BAGEL-7B-MoT", 36_864),
    "T2V-1.3B-Diffusers": ("Wan2.1-1.3B", 32_760),
    "I2V-A14B-Diffusers": ("Wan2.2-A14B, one expert", 32_760),
    "FLUX.1-dev": ("FLUX.1-dev", 4608),
    "FLUX.1-Kontext-dev": ("FLUX.1-dev", 8704),
    "Reasoning-BF16": ("Nemotron Omni 30B", 4096),
}
BEARING_ON_MEMORY = ("lora.", "parallel.", "model.recompute", "model.quantize", "model.freeze")


@pytest.mark.slow
@pytest.mark.parametrize(("page", "count"), [("bagel", 1), ("diffusion", 5), ("omni", 1)])
def test_the_other_pages_commands_fit_80_gib(tmp_path, page, count):
    lines = "".join(blocks(f"docs/{page}.md", "sh")).replace("\\\n", " ").splitlines()
    cases = []
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("bridge train")):
        given = dict(word.split("=", 1) for word in words if "=" in word)
        source = given.get("model.pipeline", given.get("model.source", ""))
        gpus = int(words[words.index("--nproc") + 1]) if "--nproc" in words else 1
        settings = {key: value for key, value in given.items() if key.startswith(BEARING_ON_MEMORY)}
        if page == "omni":  # the recipe's own default, which its tiny twin changes
            settings.setdefault("model.freeze", load_config("omni").model.freeze)
        cases += [
            fit.Case(model, gpus, 80, row, settings) for end, (model, row) in SHAPES.items() if source.endswith(end)
        ]
    assert len(cases) == count
    for number, case in enumerate(cases):
        assert fit.plan(case, tmp_path / str(number))[0].total <= 80 * GIB, case
