"""Oumi's `stream`, under `bridge train`."""

import json

import datasets
import pytest

from bridge.builders import build_dataset, build_dataset_mixture
from bridge.builders.configs import DatasetSplit
from bridge.builders.errors import DatasetError
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from bridge.training.train import train
from harness.runs import column, read_metrics

STREAM = {"data.train.stream": True}


def sequences_of(path, step):
    rows = create_task(load_config(path)).rows(step)
    return [(own.tokens.tolist(), own.trained.tolist()) for place in range(len(rows)) for own in rows[place].sequences]


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        ("alpaca", {"data.train.collator_name": "text_completions_only_with_padding"}),
        ("pairs", {"training.trainer_type": "TRL_DPO"}),
    ],
)
def test_a_stream_has_the_tokens_and_masks_of_the_indexed_split(oumi_file, data, changes):
    streamed = oumi_file(changes | STREAM, data=data, folder="streamed")
    assert load_config(streamed).data.stream
    assert sequences_of(streamed, 2) == sequences_of(oumi_file(changes, data=data), 2)


def test_a_step_of_a_packed_stream_fills_its_blocks(oumi_file, tmp_path):
    blocks = {"dataset_name": "HuggingFaceFW/fineweb-edu", "dataset_kwargs": {"seq_length": 64}, "shuffle": True}
    changes = STREAM | {"data.train.pack": True, "data.train.datasets.0": blocks}
    config = load_config(oumi_file(changes, data="documents"))
    assert config.data.shuffle
    train(config)
    steps = read_metrics(tmp_path / "run")
    assert column(steps, "bad_rows") == [0, 0, 0]
    assert all(3 * 64 < tokens <= 4 * 64 for tokens in column(steps, "tokens"))


def test_proportions_are_the_weights_of_a_stream(oumi_file, rows):
    sets = [
        {"dataset_name": "text_sft", "dataset_path": str(rows / name), "mixture_proportion": share}
        for name, share in (("chats.jsonl", 0.75), ("alpaca.jsonl", 0.25))
    ]
    config = load_config(oumi_file(STREAM | {"data.train.datasets": sets}), {"train.batch_size": 40})
    step = create_task(config).rows(1)
    assert sum("chats" in step[place].origin for place in range(40)) == 30


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"training.max_steps": -1}, "max_steps is not set"), ({"data.train.datasets.0.sample_count": 5}, "is cut to")],
)
def test_a_split_that_cannot_stream_says_why(oumi_file, changes, reason):
    config = load_config(oumi_file(STREAM | changes))
    assert not config.data.stream
    assert reason in json.dumps(config.oumi.notices)


def test_a_run_that_began_with_an_index_keeps_it(oumi_file, tmp_path):
    train(load_config(oumi_file(STREAM | {"training.max_steps": 1}), {"data.stream": False}))
    train(load_config(oumi_file(STREAM | {"training.max_steps": 2})))
    assert [sorted(step).count("bad_rows") for step in read_metrics(tmp_path / "run")] == [0, 0]


@pytest.mark.parametrize("pack", [False, True])
def test_a_built_stream_has_the_rows_of_the_table(oumi, tokenizer, pack):
    changes = {"data.train.pack": pack, "model.model_max_length": 200}
    streamed = build_dataset_mixture(oumi(changes | STREAM), tokenizer, DatasetSplit.TRAIN)
    assert isinstance(streamed, datasets.IterableDataset)
    assert list(streamed) == list(streamed) == list(build_dataset_mixture(oumi(changes), tokenizer, DatasetSplit.TRAIN))


def test_a_built_stream_reads_a_row_only_when_it_comes_near(tokenizer, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "Sound."}\n' * 5000 + "{broken\n")
    streamed = build_dataset("text_sft", tokenizer, stream=True, dataset_path=tmp_path / "rows.jsonl")
    assert len(list(streamed.take(3))) == 3
    with pytest.raises(DatasetError, match="line 5001"):
        list(streamed)
