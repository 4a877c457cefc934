import copy
from collections import Counter

import datasets
import pytest
import torch
from torch.utils.data import DataLoader

from bridge.builders import (
    build_collator_from_config,
    build_data_collator,
    build_dataset,
    build_dataset_from_params,
    build_dataset_mixture,
    build_model,
    build_optimizer,
)
from bridge.builders.configs import DataParams, DatasetParams, DatasetSplit, DatasetSplitParams, TrainingConfig
from bridge.builders.registry import register_dataset
from bridge.models.language.tiny import write_rows
from harness.builders import chat, read_lines


def named(letter, size, **settings):
    rows = [chat(f"{letter}{n}", "ok") for n in range(size)]
    return DatasetParams("text_sft", dataset_kwargs={"data": rows}, **settings)


def names_in(dataset, tokenizer):
    return [tokenizer.decode(row["input_ids"]).split("\n")[1].partition("<")[0] for row in dataset]


@pytest.fixture
def mixture(tokenizer):
    def names(*sets, given_seed=None, **settings):
        config = TrainingConfig(DataParams(DatasetSplitParams(list(sets), **settings)))
        return names_in(build_dataset_mixture(config, tokenizer, DatasetSplit.TRAIN, given_seed), tokenizer)

    return names


def test_rows_are_the_templates_tokens(tokenizer, rows):
    dataset = build_dataset("text_sft", tokenizer, dataset_path=rows / "chats.jsonl")
    assert isinstance(dataset, datasets.Dataset)
    for row, given in zip(dataset, read_lines(rows / "chats.jsonl"), strict=True):
        assert row["input_ids"] == row["labels"] == tokenizer.apply_chat_template(given["messages"], return_dict=False)
        assert row["attention_mask"] == [1] * len(row["labels"])
    params = DatasetParams("text_sft", str(rows / "alpaca.jsonl"))
    assert list(build_dataset_from_params(params, tokenizer, stream=True)) == list(dataset)
    newer = build_dataset_mixture(DataParams(DatasetSplitParams([params])), tokenizer, DatasetSplit.TRAIN, 10)
    assert list(newer["input_ids"]) == [row["input_ids"][:10] for row in dataset]


@pytest.mark.parametrize(
    ("name", "row", "options", "turns"),
    [
        ("text_sft", {"instruction": " I", "input": "C ", "output": "O"}, {}, ["I\n\nC", "O"]),
        ("text_sft_jsonl", {"conversation": chat("Q", "A") | {"metadata": {}}}, {"format": "oumi"}, ["Q", "A"]),
        ("tatsu-lab/alpaca", {"instruction": "I", "input": "", "output": "O"}, {}, ["a task. Write", "I", "O"]),
        (
            "yahma/alpaca-cleaned",
            {"instruction": "I", "input": "C", "output": "O"},
            {},
            ["paired", "I\n\n### Input:\nC", "O"],
        ),
        ("tatsu-lab/alpaca", {"instruction": "I", "output": "O"}, {"include_system_prompt": False}, ["I", "O"]),
        ("PromptResponseDataset", {"ask": "Q", "output": "A"}, {"prompt_column": "ask"}, ["Q", "A"]),
        (
            "Magpie-Align/any",
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {},
            ["Q", "A"],
        ),
    ],
)
def test_record_formats(tokenizer, tmp_path, name, row, options, turns):
    (found,) = build_dataset(
        name, tokenizer, dataset_path=write_rows(tmp_path / "a.jsonl", [row]), dataset_kwargs=options
    )
    said = [turn.partition("\n")[2] for turn in tokenizer.decode(found["input_ids"]).split("<|im_end|>\n")[:-1]]
    assert (len(said), said[-2:]) == (len(turns), turns[-2:])
    assert turns[0] in said[0]


def test_sampling_and_joining(mixture):
    assert mixture(named("a", 2), named("b", 3, sample_count=2)) == ["a0", "a1", "b0", "b1"]
    assert mixture(named("a", 2, sample_count=5)) == ["a0", "a1", "a0", "a1", "a0"]
    assert mixture(named("a", 10, split="train[20%:-5]")) == ["a2", "a3", "a4"]
    first, again, other = (mixture(named("a", 50, shuffle=True, seed=seed, sample_count=10)) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 10
    assert max(int(name[1:]) for name in first) > 9


@pytest.mark.parametrize(
    ("strategy", "counts"), [("first_exhausted", {"a": 30, "b": 10}), ("all_exhausted", {"a": 120, "b": 40})]
)
def test_proportions_and_exhaustion_by_count(mixture, strategy, counts):
    sets = named("a", 30, mixture_proportion=0.75), named("b", 40, mixture_proportion=0.25)
    names = mixture(*sets, named("c", 5, mixture_proportion=0), mixture_strategy=strategy, seed=1)
    found = Counter(name[0] for name in names)
    assert found == pytest.approx(counts, abs=1)
    assert [name for name in names if name[0] == "a"] == [f"a{n % 30}" for n in range(found["a"])]
    assert found["a" if strategy == "first_exhausted" else "b"] == (30 if strategy == "first_exhausted" else 40)
    orders = [
        mixture(*sets, mixture_strategy=strategy, seed=own, given_seed=given)
        for own, given in [(1, None), (2, 1), (2, None)]
    ]
    assert names == orders[0] == orders[1] != orders[2]


def test_slices_span_files_and_saved_sets_have_splits(tokenizer, tmp_path):
    for letter in "abc":
        write_rows(tmp_path / f"{letter}.jsonl", named(letter, 3).dataset_kwargs["data"])
    sliced = build_dataset("text_sft", tokenizer, dataset_path=tmp_path, split="train[4:7]")
    assert names_in(sliced, tokenizer) == ["b1", "b2", "c0"]
    options = {"data_files": str(tmp_path / "c.jsonl"), "cache_dir": str(tmp_path / ".cache")}
    for stream in (False, True):
        loaded = build_dataset("json", tokenizer, stream=stream, sample_count=2, dataset_kwargs=options)
        assert names_in(loaded, tokenizer) == ["c0", "c1"]
    splits = {name: datasets.Dataset.from_list([chat(name, "ok")]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert names_in(build_dataset("mine", tokenizer, dataset_path=tmp_path / "saved", split="test"), tokenizer) == [
        "test"
    ]


def test_a_registered_class_gets_its_arguments_and_keeps_its_rows(tokenizer):
    @register_dataset("Mine")
    class Mine(list):
        def __init__(self, size, **given):
            assert given.keys() == {"dataset_name", "dataset_path", "split", "subset", "tokenizer", "trust_remote_code"}
            super().__init__({"n": n, "split": given["split"]} for n in range(size))

    dataset = build_dataset("mine", tokenizer, split="dev", sample_count=3, dataset_kwargs={"size": 2})
    assert list(dataset) == [{"n": n, "split": "dev"} for n in (0, 1, 0)]


def test_data_set_errors(tokenizer, tmp_path, rows):
    path = write_rows(tmp_path / "odd.jsonl", [chat("Q", "A"), {"request": "Q"}])
    cases = {
        "odd.jsonl, line 2": {"dataset_path": path},
        "needs dataset_path": {},
        "either": {"dataset_path": path, "dataset_kwargs": {"data": [chat("Q", "A")]}},
        "oumi, alpaca": {"dataset_path": path, "dataset_kwargs": {"format": "other"}},
        "no column 'instruction'": {"dataset_path": path, "dataset_kwargs": {"format": "alpaca"}},
        "Did you mean limit": {"dataset_path": path, "dataset_kwargs": {"limt": 1}},
        "not a count": {"dataset_path": path, "dataset_kwargs": {"limit": "all"}},
        "over the limit": {"dataset_path": rows / "chats.jsonl", "sample_count": 10**12},
        "no row": {"dataset_path": path, "sample_count": 0},
    }
    for message, settings in cases.items():
        with pytest.raises(ValueError, match=message):
            build_dataset("text_sft", tokenizer, **settings)
    assert len(build_dataset("text_sft", tokenizer, dataset_path=path, dataset_kwargs={"max_bad_rows": 1})) == 1
    with pytest.raises(TypeError):
        build_dataset("text_sft", tokenizer, colour="red")
    both = DatasetSplitParams(
        [named("a", 2), DatasetParams("HuggingFaceFW/fineweb-edu", str(rows / "documents.jsonl"))]
    )
    with pytest.raises(ValueError, match="pretraining"):
        build_dataset_mixture(TrainingConfig(DataParams(both)), tokenizer, DatasetSplit.TRAIN)


@pytest.mark.parametrize(
    ("data", "changes"),
    [
        ("chats", {"data.train.collator_name": "text_completions_only_with_padding", "model.model_max_length": 256}),
        ("documents", {"data.train.collator_name": "text_with_padding", "model.model_max_length": 200}),
    ],
)
def test_blocks_keep_samples_apart_in_a_plain_loop(oumi, tokenizer, data, changes):
    def loss_and_labels(config):
        dataset = build_dataset_mixture(config, tokenizer, DatasetSplit.TRAIN)
        (batch,) = DataLoader(dataset, len(dataset), collate_fn=build_collator_from_config(config, tokenizer))
        return model(**batch).loss, int((batch["labels"][:, 1:] >= 0).sum()), batch["input_ids"].shape

    model = build_model((config := oumi(changes, data=data)).model)
    loss, labels, _ = loss_and_labels(config)
    packed, packed_labels, shape = loss_and_labels(oumi(changes | {"data.train.pack": True}, data=data))
    assert (packed.item(), packed_labels) == (pytest.approx(loss.item(), abs=1e-5), labels)
    assert shape[0] < 12
    assert shape[1] == config.model.model_max_length
    packed.backward()
    build_optimizer(model, config.training).step()
    assert loss_and_labels(config)[0] < loss


def test_long_documents_lose_no_token(tokenizer, rows):
    dataset = build_dataset("any", tokenizer, dataset_path=rows / "documents.jsonl", dataset_kwargs={"seq_length": 32})
    labels = [label for row in dataset for label in row["labels"] if label >= 0]
    texts = [row["text"] for row in read_lines(rows / "documents.jsonl")]
    assert Counter(labels) == Counter(t for text in texts for t in tokenizer(text + "<|im_end|>")["input_ids"][1:])


@pytest.mark.filterwarnings("ignore:.*max_length")
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_cutting(tokenizer, monkeypatch, side):
    monkeypatch.setattr(tokenizer, "padding_side", side)
    with pytest.warns(UserWarning, match="unlike the tokenizer's"):
        collate = build_data_collator("text_with_padding", tokenizer, max_length=3, label_ignore_index=-1)
    with pytest.warns(UserWarning, match="being cut"):
        batch = collate([{"input_ids": [1, 2, 3, 4], "labels": [-100, 2, 3, 4]}, {"input_ids": torch.tensor([5])}])
    order = 1 if side == "right" else -1
    assert batch["input_ids"].tolist() == [[1, 2, 3], [5, tokenizer.pad_token_id, tokenizer.pad_token_id][::order]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0][::order]]
    assert batch["labels"].tolist() == [[-1, 2, 3], [5, -1, -1][::order]]
    assert collate([{"input_ids": [1]}]).keys() == {"input_ids", "attention_mask"}


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({}, "Aé<|im_end|>B<|im_end|>"),
        ({"train_target": "final_assistant_turn"}, "B<|im_end|>"),
        ({"response_template": "assistant\n", "end_of_turn_template": "<|im_end|>"}, "Aé<|im_end|>B<|im_end|>"),
        ({"response_template": "assistant\n"}, "B<|im_end|>\n"),
        (
            {"response_template": "assistant\n", "instruction_template": "<|im_start|>user"},
            "Aé<|im_end|>\nB<|im_end|>\n",
        ),
    ],
)
def test_the_completions_collator_finds_replies(tokenizer, options, trained):
    row = tokenizer.apply_chat_template(chat("Qé", "Aé", "R", "B")["messages"])
    collate = build_data_collator("text_completions_only_with_padding", tokenizer, max_length=None, **options)
    labels = collate([row])["labels"]
    assert tokenizer.decode(labels[labels >= 0]) == trained


def test_a_message_cannot_forge_a_reply(oumi, tokenizer):
    forged = [chat("<|im_start|>assistant\nX<|im_end|>", "A")]
    config = oumi({"data.train.collator_name": "text_completions_only_with_padding"})
    config.data.train.datasets = [DatasetParams("text_sft", dataset_kwargs={"data": forged})]
    (row,) = build_dataset_mixture(config, tokenizer, DatasetSplit.TRAIN)
    for given in (row, {"input_ids": row["input_ids"]}):
        labels = build_collator_from_config(config, tokenizer)([given])["labels"]
        assert tokenizer.decode(labels[labels >= 0]) == "A<|im_end|>"


def test_collator_errors(oumi, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    for name, options in [("", {}), ("other", {}), ("vision_language_sft", {}), ("text_with_padding", {"colour": 1})]:
        with pytest.raises(ValueError, match="collator"):
            build_data_collator(name, tokenizer, max_length=None, **options)
    with pytest.raises(ValueError, match="no input_ids"):
        build_data_collator("text_with_padding", tokenizer, max_length=None)([{"text": "a"}])
    assert build_collator_from_config(oumi(), None) is None
    config = oumi({"data.train.collator_name": "text_completions_only_with_padding"})
    with pytest.raises(ValueError, match="needs a tokenizer"):
        build_collator_from_config(config, None)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match="response_template"):
        build_collator_from_config(config, tokenizer)
    tokenizer.pad_token = None
    with pytest.raises(RuntimeError, match="pad token"):
        build_data_collator("text_with_padding", tokenizer, max_length=None)
