import pytest

from bridge.models.language.objectives import cross_entropy
from bridge.nn import token_mixing
from bridge.nn.segments import Segments
from bridge.training.task import LOSS
from bridge.training.verify import show, verify
from harness.marks import slow


@pytest.fixture
def failures(run):
    def names(config, ranks=1):
        results = list(verify(config, ranks, launcher=run))
        assert show(results) == all(result.holds for result in results)
        return {result.name.split()[0] for result in results if not result.holds}

    return names


@pytest.mark.parametrize(
    ("model", "recipe", "changes"),
    [
        ("llama", "sft-tiny", {"parallel.tensor": 2, "lora": {"rank": 2, "dropout": 0.5}}),
        slow("nemotron_h", "pretrain-tiny", {"parallel.expert": 2, "model.init": "random"}),
        ("qwen3", "dpo-tiny", {"parallel.pipeline": 2, "model.layers": 2, "optimizer.lr": 1e-5}),
        ("gpt2", "sft-tiny", {"model.dropout": True, "model.precision": "bf16"}),
    ],
)
def test_sound_runs_pass(configure, failures, capsys, model, recipe, changes):
    assert failures(configure(changes, model, recipe), ranks=2) == set()
    assert capsys.readouterr().out.count("  ok") >= 5


def test_attention_that_leaks_across_samples_fails(configure, failures, monkeypatch):
    attend = token_mixing.attend

    def leaking(query, key, value, segments, **options):
        return attend(query, key, value, Segments.of([len(query)]).to(query.device), **options)

    monkeypatch.setattr(token_mixing, "attend", leaking)
    assert failures(configure()) == {"imported", "exported", "packed", "accumulated"}


def test_a_loss_averaged_per_micro_batch_fails(configure, failures, monkeypatch):
    def averaged(pack, loss):
        mean, one = loss / len(pack.labels), loss.new_ones(()).int()
        return mean, one, {LOSS: mean.new_tensor([mean.item(), 1])}

    monkeypatch.setattr(cross_entropy, "loss_over_tokens", averaged)
    assert failures(configure()) == {"packed", "accumulated"}
