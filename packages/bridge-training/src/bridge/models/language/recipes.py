"""The language recipes. Each first line is what `bridge recipes` shows."""

from pathlib import Path

from bridge.data.config import DataConfig
from bridge.training.config import ConfigContainer, ModelConfig, OptimizerConfig, TrainConfig
from bridge.training.overrides import override


def quickstart() -> ConfigContainer:
    """Teach SmolLM2-135M to answer like a ship's captain, in minutes on a laptop."""
    return ConfigContainer(
        output="runs/quickstart",
        model=ModelConfig(source="HuggingFaceTB/SmolLM2-135M-Instruct", compile=False),  # too short to repay compiling
        data=DataConfig(train=str(Path(__file__).with_name("quickstart.jsonl"))),
        train=TrainConfig(
            steps=24, batch_size=8, preview=["What is the capital of Japan?", "How can I get better at chess?"]
        ),
        optimizer=OptimizerConfig(lr=3e-4, schedule="linear", warmup_steps=2),
    )


def sft() -> ConfigContainer:
    """Fine-tune on chats, with the loss on the assistant's replies."""
    return ConfigContainer(train=TrainConfig(epochs=1))


def pretrain() -> ConfigContainer:
    """Train on documents, from the source's weights or (model.init=random) from scratch."""
    return ConfigContainer(
        data=DataConfig(loss_on="all", overlong="split"),
        train=TrainConfig(epochs=1, batch_size=64),
        optimizer=OptimizerConfig(lr=3e-4, schedule="wsd", warmup_steps=100, weight_decay=0.1, betas=(0.9, 0.95)),
    )


def dpo() -> ConfigContainer:
    """Align a chat model on pairs of chosen and rejected replies."""
    return ConfigContainer(
        task="dpo", model=ModelConfig(dropout=False), train=TrainConfig(epochs=1), optimizer=OptimizerConfig(lr=1e-6)
    )


def kto() -> ConfigContainer:
    """Align a chat model on single replies, each labelled as wanted or not."""
    return ConfigContainer(
        objective="kto",
        model=ModelConfig(dropout=False),
        train=TrainConfig(epochs=1),
        optimizer=OptimizerConfig(lr=1e-6),
    )


def grpo() -> ConfigContainer:
    """Learn from rewards: the model answers each prompt several times, and moves towards its best replies."""
    return ConfigContainer(
        objective="grpo",
        model=ModelConfig(dropout=False),
        train=TrainConfig(epochs=1, batch_size=8),
        optimizer=OptimizerConfig(lr=1e-6),
    )


def distill() -> ConfigContainer:
    """Teach a small model a larger one's distribution, on given replies or on its own."""
    return ConfigContainer(
        objective="distill",
        model=ModelConfig(dropout=False),
        train=TrainConfig(epochs=1),
        optimizer=OptimizerConfig(lr=2e-5),
    )


def _tiny(config: ConfigContainer, name: str, rows: str, lr: float) -> ConfigContainer:
    from bridge.models.language.tiny import tiny_files

    folder = tiny_files()
    changes = {
        "output": f"runs/{name}-tiny",
        "model.source": folder / "model",
        "data.train": folder / f"{rows}.jsonl",
        "train": {"steps": 10, "epochs": None, "batch_size": 8},
        "optimizer": {"lr": lr, "warmup_steps": 0},
    }
    return override(config, changes)


def sft_tiny() -> ConfigContainer:
    """sft on a toy model and generated data: offline, in seconds."""
    return _tiny(sft(), "sft", "chats", lr=3e-3)


def pretrain_tiny() -> ConfigContainer:
    """pretrain on a toy model and generated data: offline, in seconds."""
    return _tiny(pretrain(), "pretrain", "documents", lr=3e-3)


def dpo_tiny() -> ConfigContainer:
    """dpo on a toy model and generated data: offline, in seconds."""
    return _tiny(dpo(), "dpo", "pairs", lr=3e-4)


def kto_tiny() -> ConfigContainer:
    """kto on a toy model and generated data: offline, in seconds."""
    from bridge.models.language.tiny import more_tiny_files

    return override(_tiny(kto(), "kto", "chats", lr=3e-4), {"data.train": more_tiny_files() / "labelled.jsonl"})


def grpo_tiny() -> ConfigContainer:
    """grpo on a toy model and generated data: offline, in seconds."""
    settings = {"rewards": ["pattern:[0-9]"], "group_size": 4, "max_new_tokens": 8}
    return override(_tiny(grpo(), "grpo", "chats", lr=3e-3), {"grpo": settings})


def distill_tiny() -> ConfigContainer:
    """distill on toy models and generated data: offline, in seconds."""
    from bridge.models.language.tiny import more_tiny_files

    settings = {"teacher": more_tiny_files() / "teacher", "max_new_tokens": 8}
    return override(_tiny(distill(), "distill", "chats", lr=3e-3), {"distill": settings})
