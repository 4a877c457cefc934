"""`bridge eval`, `bridge generate --rows`, the model card and `--push`."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from transformers import AutoTokenizer

from bridge.errors import CheckpointError
from bridge.models.language.tiny import write_rows
from bridge.training import hub
from bridge.training.evaluation import evaluate
from bridge.training.export import export, generate
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from bridge.training.train import train
from harness.replies import plain_replies, read_baseline
from harness.runs import load_plainly, read_metrics

TAUGHT = {"Who?": "Me", "How many are there?": "12", "Where?": "[b]At sea[/b]"}
HELD_OUT = TAUGHT | {"Something else entirely?": "No"}


@pytest.fixture(scope="module")
def taught(configure, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-folder")
    for name, pairs in (("train `x`", TAUGHT), ("held-out", HELD_OUT)):
        write_rows(folder / f"{name}.jsonl", [{"prompt": ask, "completion": say} for ask, say in pairs.items()])
    data = {"train": folder / "train `x`.jsonl", "validation": folder / "held-out.jsonl"}
    learning = {"train.steps": 60, "train.batch_size": 3, "train.validate_every": 20, "optimizer.lr": 5e-3}
    scoring = {"eval": {"metrics": "exact", "max_new_tokens": 16}, "checkpoint.best": "exact"}
    config = configure({"data": data, **learning, **scoring})
    train(config)
    return config


def test_a_run_is_shown_beside_its_source_with_the_scores_of_its_validations(bridge, taught):
    status, out, _ = bridge("eval", taught.output, taught.data.validation, "--json", "--out", "rows.jsonl")
    report = json.loads(out)
    last, first = read_metrics(taught.output)[-1], read_baseline(taught.output)
    assert (status, report["rows"], report["step"], report["exact"]) == (0, 4, 60, 0.75)
    assert report["loss"] == pytest.approx(last["val_loss"], abs=1e-4)
    assert report["source"] == pytest.approx({"loss": first["val_loss"], "exact": 0}, abs=1e-4)
    assert report["difference"]["exact"][0] <= 0.75 <= report["difference"]["exact"][1]
    assert [origin[-1] for origin in report["changed"]["exact"]["better"]] == ["1", "2", "3"]
    lines = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    assert [line["reply"] for line in lines[:3]] == list(TAUGHT.values())
    assert all(line["source_reply"] != line["reply"] for line in lines)

    status, out, _ = bridge("eval", taught.output, taught.data.validation, "--best", "--metric", "exact,wer")
    assert "wer: 3 rows got better" in out or "wer: 4 rows got better" in out
    assert "already exists" in bridge("eval", taught.output, taught.data.validation, "--out", "rows.jsonl")[2]


def test_rows_without_replies_are_scored_by_a_function(taught, tmp_path, capsys):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Who?", "size": 2}, {"prompt": "Where?", "size": 5}])

    def fits(completions, size):
        return [len(text) == wanted for text, wanted in zip(completions, size, strict=True)]

    assert evaluate(taught.output, tmp_path / "rows.jsonl", [fits], with_source=False).scores == {"fits": 0.5}
    assert "there is no loss" in capsys.readouterr().out


def test_files_chats_and_strings_get_the_replies_of_transformers(bridge, taught):
    export(taught.output, "model")
    chats = [[{"role": "user", "content": ask}] for ask in HELD_OUT]
    chats.append(
        [{"role": "system", "content": "Be brief."}, *chats[0], {"role": "assistant", "content": "I"}, *chats[2]]
    )
    expected = plain_replies(load_plainly("model"), AutoTokenizer.from_pretrained("model"), chats, 16)
    assert generate("model", [*chats, *HELD_OUT], max_new_tokens=16) == expected + expected[:4]

    write_rows(Path("chats.jsonl"), [{"messages": chat} for chat in chats])
    common = "generate", "model", "--rows", "chats.jsonl", "--max-new-tokens", 16
    assert bridge(*common, "--out", "replies.jsonl")[0] == 0
    assert [json.loads(line)["reply"] for line in Path("replies.jsonl").read_text().splitlines()] == expected
    sampled = [bridge(*common, "--temperature", 3, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert len(list(map(json.loads, sampled[0].splitlines()))) == 5
    assert "either --prompt TEXT or --rows" in bridge("generate", "model")[2]


def test_a_run_folder_never_imports_the_code_that_it_names(bridge, taught, tmp_path):
    Path("trap.py").write_text("open('sprung', 'w')\ndef score(completions): return [1] * len(completions)\n")
    train(override(taught, {"output": "run", "train.steps": 1, "eval.metrics": "exact,trap.py:score"}))
    Path("sprung").unlink()
    del sys.modules[f"bridge_user_code:{tmp_path / 'trap.py'}"]
    assert bridge("eval", "run", taught.data.validation)[0] == bridge("export", "run", "model")[0] == 0
    assert "would import trap.py:score" in bridge("train", "run/config.yaml")[2]
    assert not Path("sprung").exists()
    assert load_config("run/config.yaml", ["eval.metrics=trap.py:score"]).eval.metrics == ["trap.py:score"]


def test_the_model_card_has_the_scores_and_no_folders(taught, tmp_path):
    export(taught.output, tmp_path / "model")
    card = huggingface_hub.ModelCard.load(tmp_path / "model/README.md")
    assert (card.data.library_name, card.data.base_model) == ("transformers", None)
    assert "| `exact` | 0.0000 | 0.7500 |" in card.text
    assert "`` train `x`.jsonl ``" in card.text
    assert "lr: 0.005" in card.text
    assert "private-folder" not in card.text
    assert str(tmp_path.parent) not in card.text


class Hub(BaseHTTPRequestHandler):
    """The requests of an upload, as the Hub answers them."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{self.server.server_port}/me/model"
        answer = {}
        if self.path.endswith("/repos/create"):
            self.server.created = json.loads(body)
            answer = {"url": address}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {
                "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            }
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            answer = {"commitUrl": f"{address}/commit/{'0' * 40}", "commitOid": "0" * 40}
        self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 401)
        self.send_header("Content-Length", str(len(json.dumps(answer))))
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def test_an_export_is_uploaded_whole_and_private(bridge, taught, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "wrong")
        refused = bridge("export", taught.output, "first", "--push", "me/model")
        monkeypatch.setenv("HF_TOKEN", "right")
        accepted = bridge("export", taught.output, "model", "--push", "me/model")
        server.shutdown()
    assert (refused[0], accepted[0]) == (2, 0), accepted
    assert "The export is whole" in refused[2]
    assert server.created.get("private") or server.created["visibility"] == "private"
    assert server.files == {path.name: path.read_bytes() for path in Path("model").iterdir()}
    assert "cannot name a repository" in bridge("export", taught.output, "third", "--push", "a/b/c")[2]


def test_an_uploaded_adapter_does_not_name_a_folder(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/home/me/base", "r": 2}))
    assert json.loads(hub._published(tmp_path / "adapter_config.json")) == {"base_model_name_or_path": "base", "r": 2}


@pytest.mark.parametrize(
    ("recipe", "row", "names"),
    [
        ("dpo-tiny", {"prompt": "Who?", "chosen": "Me", "rejected": "You"}, {"loss"}),
        ("grpo-tiny", {"prompt": "Who?", "answer": "Me"}, {"pattern"}),
    ],
)
def test_a_run_is_evaluated_on_its_own_kind_of_rows(configure, tmp_path, recipe, row, names):
    write_rows(tmp_path / "rows.jsonl", [row])
    config = configure({"train.steps": 1}, recipe=recipe)
    train(config)
    assert evaluate(config.output, tmp_path / "rows.jsonl", with_source=False).scores.keys() == names


def test_a_programs_reward_is_in_the_card_and_is_needed_to_resume(configure, tmp_path):
    def shortest(completions):
        return [-len(text) for text in completions]

    config = configure({"train.steps": 1, "ema.decay": 0.5, "data.validation_share": 0.02}, recipe="grpo-tiny")
    train(config, rewards=shortest)
    export(config.output, tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert ("shortest" in card, "pattern" in card, "moving average, which was not scored" in card) == (
        True,
        False,
        True,
    )
    with pytest.raises(CheckpointError, match=r"train\(rewards\) has changed"):
        train(override(config, {"train.steps": 2}))
