"""How a step is packed and divided changes its speed and nothing else."""

import functools
import itertools

import pytest

from bridge.errors import ConfigError
from bridge.training.overrides import override
from harness.marks import slow
from harness.runs import assert_same_run, column

SMALL_PACKS = {"train.micro_batch_tokens": 160}
MODELS = ["llama", "qwen3_moe", "nemotron_h"]
LAYOUTS = {
    "data-2": (2, {}),
    "data-3-overlapped": (3, {"overlap": True}),
    "tensor-2": (2, {"tensor": 2}),
    "pipeline-2": (2, {"pipeline": 2}),
    "pipeline-3": (3, {"pipeline": 3}),
    "context-2": (2, {"context": 2}),
    "context-4": (4, {"context": 4}),
    "tensor-2-pipeline-2": (4, {"tensor": 2, "pipeline": 2}),
    "tensor-2-context-2": (4, {"tensor": 2, "context": 2}),
    "data-2-pipeline-2-overlapped": (4, {"pipeline": 2, "overlap": True}),
}
EXPERT_LAYOUTS = {
    "expert-2": (2, {"expert": 2}),
    "expert-2-tensor-2": (4, {"expert": 2, "tensor": 2}),
    "expert-2-pipeline-2": (4, {"expert": 2, "pipeline": 2}),
    "expert-4-context-2-overlapped": (4, {"expert": 4, "context": 2, "overlap": True}),
}
MATRIX = [*itertools.product(MODELS, LAYOUTS), *itertools.product(MODELS[1:], EXPERT_LAYOUTS)]
# Every layout once, and every model with every kind of parallelism. The rest of the matrix is marked slow.
PAIRWISE = [
    ("llama", "data-3-overlapped"),
    ("llama", "pipeline-2"),
    ("llama", "context-4"),
    ("llama", "tensor-2-pipeline-2"),
    ("qwen3_moe", "tensor-2-context-2"),
    ("qwen3_moe", "data-2-pipeline-2-overlapped"),
    ("qwen3_moe", "expert-2"),
    ("qwen3_moe", "expert-2-tensor-2"),
    ("nemotron_h", "data-2"),
    ("nemotron_h", "tensor-2"),
    ("nemotron_h", "pipeline-3"),
    ("nemotron_h", "context-2"),
    ("nemotron_h", "expert-2-pipeline-2"),
    ("nemotron_h", "expert-4-context-2-overlapped"),
]


@pytest.fixture(scope="module")
def one_process(configure, run):
    @functools.cache
    def metrics(model, steps=3):
        return run(configure({"train.steps": steps, "data.validation_share": 0.05}, model))

    return metrics


def test_the_rows_have_very_different_label_counts(configure, run):
    counts = column(run(configure({"train.batch_size": 1, "train.steps": 6})), "label_tokens")
    assert max(counts) > 10 * min(counts)


@pytest.mark.parametrize("model", [*MODELS, "mistral", "gpt2"])
@pytest.mark.parametrize("change", [{"data.pack": False}, SMALL_PACKS, {"model.recompute": True}], ids=str)
def test_packing_accumulation_and_recomputation(configure, run, one_process, model, change):
    assert_same_run(run(configure(change | {"data.validation_share": 0.05}, model)), one_process(model))


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *PAIRWISE,
        *(slow(*case) for case in MATRIX if case not in PAIRWISE),
        ("llama-biases", "tensor-2"),
        ("qwen3", "tensor-2-pipeline-2"),
        ("qwen2", "pipeline-3"),
        ("mistral", "context-2"),
        ("gpt2", "data-2"),
    ],
)
def test_layout_equals_one_process(configure, run, one_process, model, layout):
    ranks, parallel = (LAYOUTS | EXPERT_LAYOUTS)[layout]
    steps = run(configure(SMALL_PACKS | {"parallel": parallel, "data.validation_share": 0.05}, model), ranks)
    assert_same_run(steps, one_process(model))
    for name in one_process(model)[-1].keys() & {"val_loss", "load_balancing_loss"}:
        assert steps[-1][name] == pytest.approx(one_process(model)[-1][name], abs=1e-4)


def test_the_quick_cases_have_every_layout_and_pair_each_model_with_each_kind_of_parallelism():
    def pairs(cases):
        return {(model, word) for model, layout in cases for word in layout.split("-") if word.isalpha()}

    assert {layout for _, layout in PAIRWISE} == {layout for _, layout in MATRIX}
    assert pairs(PAIRWISE) == pairs(MATRIX)


def test_uneven_stages(configure, run, one_process):
    config = configure(
        {"parallel": {"pipeline": 2, "stage_layers": [1, 4]}, "data.validation_share": 0.05}, "nemotron_h"
    )
    assert_same_run(run(config, 2), one_process("nemotron_h"))


@pytest.mark.parametrize(("model", "parallel"), [("llama", {}), ("mixtral", {"expert": 2}), ("gemma2", {})])
def test_a_rank_without_rows(configure, run, model, parallel):
    one_row = {"train.batch_size": 1}
    assert_same_run(run(configure(one_row | {"parallel": parallel}, model), 2), run(configure(one_row, model)))


def test_random_weights_do_not_depend_on_the_layout(configure, run):
    fresh = {"model.init": "random"}
    expected = run(configure(fresh, "nemotron_h", "pretrain-tiny"))
    sharded = configure(fresh | {"parallel": {"tensor": 2, "pipeline": 2}}, "nemotron_h", "pretrain-tiny")
    assert_same_run(run(sharded, 4), expected)
    assert run(configure(fresh | {"train.seed": 1}, "nemotron_h", "pretrain-tiny"))[0]["loss"] != expected[0]["loss"]


@pytest.mark.parametrize("model", [slow("llama"), slow("qwen3_moe"), "nemotron_h"])
def test_a_run_resumes_under_other_layouts(configure, run, one_process, model):
    config = configure({"data.validation_share": 0.05, "checkpoint.background": True, "checkpoint.every": 1}, model)
    last = {"expert": 1 if model == "llama" else 2}
    for steps, ranks, parallel in [
        (2, 2, {"tensor": 2}),
        (3, 2, {"pipeline": 2}),
        (4, 1, {}),
        (5, 3, {}),
        (7, 2, last),
    ]:
        resumed = run(override(config, {"train.steps": steps, "parallel": parallel}), ranks)
    assert_same_run(resumed, one_process(model, 7))


def test_an_impossible_layout_lists_possible_ones(configure, run):
    with pytest.raises(ConfigError, match=r"(?s)1 key-value heads do not divide by tensor = 2.*parallel.pipeline=2"):
        run(configure({"parallel.tensor": 2}, "mistral"), 2)
    with pytest.raises(ConfigError, match=r"ranks \(--nproc\) must be a multiple"):
        run(configure({"parallel.pipeline": 2}))
    with pytest.raises(ConfigError, match="data parallelism only"):
        run(configure({"parallel.tensor": 2}, "gpt2"), 2)
