"""What a template's rules mean for a whole run: what an export says, where it stops, and how the run resumes."""

import datetime

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from bridge.models.language.tiny import CHATML, write_model, write_rows
from bridge.training.export import export, generate
from harness.marks import slow
from harness.runs import column, load_plainly
from harness.templates import FAULTS, published, tokenizer_for

QUESTION = {"role": "user", "content": "Two and two?"}
REASONED = FAULTS / "masks/reasoned-reply.jsonl"


def model_with(folder, template):
    """Its own EOS ends no turn, as with a base model."""
    tokenizer = tokenizer_for(template)
    write_model(folder, eos_token_id=tokenizer.eos_token_id, pad_token_id=None, num_hidden_layers=2)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("template", "written", "stop"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>Four.", "<|return|>"),
        ("glm4moe", "\n<think>Add them.</think>\nFour.", "<|user|>"),
        slow("qwen3", "<think>\nAdd them.\n</think>\n\nFour.", "<|im_end|>"),
        slow("cohere2", "<think>Add them.</think>Four.", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
    ids=["gpt-oss", "glm", "chatml", "cohere"],
)  # fmt: skip
def test_an_export_reproduces_its_reasoning_and_reply_and_stops(configure, run, tmp_path, template, written, stop):
    rows = REASONED
    if template == "cohere2":  # it has no field for reasoning
        rows = write_rows(tmp_path / "a.jsonl", [{"messages": [QUESTION, {"role": "assistant", "content": written}]}])
    source = model_with(tmp_path / "model", published(template))
    config = configure(
        {"model.source": source, "data.train": rows, "train": {"steps": 80, "batch_size": 1}, "optimizer.lr": 5e-3}
    )
    assert column(run(config))[-1] < 0.03
    export(config.output, tmp_path / "export")

    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path / "export"), load_plainly(tmp_path / "export")
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=80, do_sample=False)
    assert tokenizer.decode(output[0, len(prompt) :]) == written + stop
    assert generate(tmp_path / "export", [QUESTION["content"]], max_new_tokens=80) == [written]


def test_an_adapter_of_a_base_model_says_where_to_stop(configure, run, tmp_path):
    config = configure({"model.source": model_with(tmp_path / "model", CHATML), "lora.rank": 2, "train.steps": 1})
    run(config)
    export(config.output, tmp_path / "adapter", adapter=True)
    stops = GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id
    assert AutoTokenizer.from_pretrained(tmp_path / "adapter").convert_ids_to_tokens(stops) == ["</s>", "<|im_end|>"]


def test_a_run_keeps_its_date_when_it_resumes_on_a_new_index(configure, run, tmp_path, monkeypatch):
    source = model_with(tmp_path / "model", "{{ strftime_now('%d %b %Y') }}" + CHATML)
    changes = {"model.source": source, "output": tmp_path / "run"}
    run(configure(changes | {"train.steps": 1, "data.template_date": datetime.date(2021, 3, 4)}))
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path / "other-cache"))
    assert len(run(configure(changes | {"train.steps": 2}))) == 2

    run(configure(changes | {"train.steps": 1, "output": tmp_path / "today"}))
    assert "template_date: '20" in (tmp_path / "today/config.yaml").read_text()
