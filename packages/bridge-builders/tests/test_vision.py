import base64

import pytest
import torch
import transformers
from PIL import Image

from bridge.builders import (
    build_collator_from_config,
    build_data_collator,
    build_dataset_mixture,
    build_model,
    build_processor,
    build_tokenizer,
    is_image_text_llm,
)
from bridge.builders.configs import DatasetSplit, ModelParams, TrainingConfig
from bridge.models.language.tiny import write_rows
from bridge.training.check import check
from bridge.training.recipes import load_config
from bridge.training.train import train
from harness.builders import build_all, chat, read_lines, write_config
from harness.runs import assert_same_run, read_metrics

tiny = pytest.importorskip("bridge.models.nemotron_omni.tiny")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A toy LLaVA, and rows with one image, none, two, and an embedded one."""
    tiny.write_llava((root := tmp_path_factory.mktemp("llava")) / "model")
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 50), colour).save(root / f"{colour}.png")
    red, blue = ({"type": "image_path", "content": str(root / f"{colour}.png")} for colour in ("red", "blue"))
    embedded = {"type": "image_binary", "binary": base64.b64encode((root / "blue.png").read_bytes()).decode()}
    shown = [[red], [], [red, blue], [embedded]]
    write_rows(
        root / "rows.jsonl", [chat([*s, {"type": "text", "content": "What?"}], f"{len(s)} of them") for s in shown]
    )
    return root


@pytest.fixture
def file(folder, tmp_path):
    settings = {
        "data.train.datasets.0.dataset_name": "vl_sft",
        "data.train.collator_name": "vision_language_with_padding",
    }
    return lambda changes=None: write_config(
        tmp_path, folder / "model", folder / "rows.jsonl", settings | (changes or {})
    )


def test_both_collators_take_text_rows_among_image_rows(file, folder):
    config = TrainingConfig.from_yaml(file())
    tokenizer, conversations = build_tokenizer(config.model), read_lines(folder / "rows.jsonl")
    processor = build_processor(config.model.model_name, tokenizer)
    assert is_image_text_llm(config.model)
    assert (type(processor), processor.tokenizer) == (transformers.LlavaProcessor, tokenizer)
    images = [Image.open(folder / f"{colour}.png") for colour in ("red", "red", "blue", "blue")]
    texts = [tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in conversations]
    expected = processor(text=texts, images=images, padding=True, return_tensors="pt")
    is_word = expected["attention_mask"].bool() & (expected["input_ids"] != processor.image_token_id)

    dataset = list(build_dataset_mixture(config, tokenizer, DatasetSplit.TRAIN))
    whole = build_data_collator("vision_language_sft", tokenizer, max_length=None, processor_name=str(folder / "model"))
    for batch in (build_collator_from_config(config, tokenizer)(dataset), whole(conversations), whole(dataset)):
        assert all(torch.equal(batch[name], values) for name, values in expected.items())
        assert torch.equal(batch["labels"], expected["input_ids"].masked_fill(~is_word, -100))
    assert build_model(config.model)(**batch).loss.isfinite()
    assert "pixel_values" not in whole(conversations[1:2])

    options = {"processor_name": str(folder / "model"), "train_on_completions_only": True}
    for given in (conversations, dataset):
        labels = build_data_collator("vision_language_sft", tokenizer, max_length=None, **options)(given)["labels"][2]
        assert tokenizer.decode(labels[labels >= 0]) == f"2 of them {tokenizer.eos_token}"


@pytest.mark.filterwarnings("ignore:.*max_length")
def test_rows_of_ones_own_are_stacked_and_images_never_cut(folder):
    tokenizer = build_tokenizer(ModelParams(folder / "model"))
    image, collate = (
        tokenizer.get_added_vocab()["<image>"],
        build_data_collator("vision_language_with_padding", tokenizer, max_length=3),
    )
    rows = [
        {"input_ids": [image, 1, 2, 3], "pixel_values": torch.ones(3, 4, 4), "token_type_ids": [1, 0, 0, 0]},
        {"input_ids": [1, 2]},
        {"input_ids": [image], "pixel_values": torch.ones(3, 2, 4), "token_type_ids": [1]},
    ]
    batch = collate(rows)
    assert batch["pixel_values"].shape == (2, 3, 4, 4)
    assert batch["token_type_ids"].tolist() == [[1, 0, 0], [0, 0, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="image tokens beyond"):
        collate([rows[0] | {"input_ids": [1, 2, image, image]}])


def test_a_file_and_a_script_train_alike_around_a_frozen_tower(file, folder, tmp_path, capsys):
    path = file({"model.freeze_layers": ["vision_tower"], "model.chat_template": "llava"})
    train(load_config(path, {"output": tmp_path / "file"}))
    assert "loss covers prompts" in capsys.readouterr().out
    trainer = build_all(config := TrainingConfig.from_yaml(path))
    trainer.processor = build_processor(config.model.model_name, trainer.processing_class)
    trainer.train()
    trainer.save_model(config)
    assert_same_run(read_metrics(tmp_path / "run"), read_metrics(tmp_path / "file"))
    load = transformers.AutoModelForImageTextToText.from_pretrained
    before = load(folder / "model").state_dict()
    for output in (tmp_path / "file", tmp_path / "run"):
        after = load(output).state_dict()
        assert {n for n in before if torch.equal(before[n], after[n])} == {n for n in before if "vision_tower" in n}
        assert (
            "USER"
            in transformers.AutoProcessor.from_pretrained(output).apply_chat_template(chat("Q")["messages"]).upper()
        )


def test_visual_questions_with_lora(file, folder, tmp_path):
    rows = [
        {"image": str(folder / "red.png"), "question": "Colour?", "multiple_choice_answer": "red", "answers": ["red"]}
    ]
    changes = {
        "data.train.datasets.0": {"dataset_name": "merve/vqav2-small", "split": "validation"},
        "data.train.datasets.0.dataset_path": str(write_rows(tmp_path / "questions.jsonl", rows)),
        "training": {"use_peft": True, "max_steps": 2},
        "peft.lora_target_modules": ["q_proj"],
    }
    train(load_config(file(changes)))
    first, second = read_metrics(tmp_path / "run")
    assert second["loss"] < first["loss"]
    assert (tmp_path / "run/adapter_model.safetensors").exists()


def test_the_collators_processor_options_apply(file, capsys):
    options = {"processor_kwargs": {"do_normalize": False}}
    path = file({"data.train": {"collator_name": "vision_language_sft", "collator_kwargs": options}})
    assert load_config(path).model.processor_options == {"do_normalize": False}
    config = TrainingConfig.from_yaml(path)
    pixels = build_dataset_mixture(config, build_tokenizer(config.model), DatasetSplit.TRAIN)[0]["pixel_values"]
    assert pixels.mean((0, 2, 3)).tolist() == pytest.approx([1, 0, 0])
    assert "loss covers prompts" in capsys.readouterr().out


def test_dpo_with_images_from_a_file(folder, tmp_path):
    pairs = [
        {"prompt": "Which?", "chosen": colour, "rejected": other, "images": [str(folder / f"{colour}.png")]}
        for colour, other in [("red", "blue"), ("blue", "red")]
    ]
    changes = {"data.train.datasets.0.dataset_name": "vision_dpo_jsonl", "training.trainer_type": "TRL_DPO"}
    train(load_config(write_config(tmp_path, folder / "model", write_rows(tmp_path / "pairs.jsonl", pairs), changes)))
    first, *_, last = read_metrics(tmp_path / "run")
    assert first["loss"] == pytest.approx(0.6931, abs=1e-4)
    # The two rows differ only in their images, so without those no step could gain anything.
    assert last["loss"] < first["loss"] - 1e-4


def test_a_vision_model_trains_on_text_alone(folder, rows, tmp_path, capsys):
    train(load_config(write_config(tmp_path, folder / "model", rows / "chats.jsonl", {"training.max_steps": 1})))
    assert "no row has an image" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["hf_vision", "HuggingFaceDataset"])
def test_sets_whose_columns_are_named(file, folder, name):
    columns = {"image_column": "photo", "question_column": "ask", "answer_column": "say", "system_prompt": "Be brief."}
    row = {"photo": str(folder / "red.png"), "ask": "Which?", "say": "Red."}
    if name == "HuggingFaceDataset":
        columns = {"messages_column": "turns"}
        row = {"turns": chat("Be brief. Which?", "Red.")["messages"], "image": row["photo"]}
    source = {"dataset_name": name, "dataset_kwargs": {"data": [row], **columns}}
    (example,) = check(load_config(file({"data.train.datasets": [source]}))).data.examples
    shown = "".join(text for text, _ in example.parts)
    assert all(words in shown for words in ("Be brief.", "Which?", "Red.", "image"))
