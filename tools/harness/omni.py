"""Toy towers and image-text models, and rows as transformers' own processors read them."""

import contextlib
import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from bridge.models.nemotron_omni.tiny import PARAKEET, TOWER, save_toy
from bridge.training.callbacks import Callback
from bridge.training.config import ConfigContainer
from bridge.training.runtime.hardware import device_type
from bridge.training.state import GlobalState
from bridge.training.train import train

_LAYERS = TOWER | {"intermediate_size": 48}


def write_tower(folder: Path, kind: str) -> Path:
    """A whole `siglip`, `clip`, `whisper` or `parakeet` model, stored as on the Hub. CLIP's grid is odd."""
    text = _LAYERS | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    if kind == "siglip":
        vision = _LAYERS | {"image_size": 32, "patch_size": 8}
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
        return save_toy(folder, lambda: transformers.SiglipModel(config), processor)
    if kind == "clip":
        vision = _LAYERS | {"image_size": 42, "patch_size": 14}
        config = transformers.CLIPConfig(text_config=text, vision_config=vision)
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 42}, crop_size={"height": 42, "width": 42})
        return save_toy(folder, lambda: transformers.CLIPModel(config), processor)
    if kind == "whisper":
        sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        both = {f"{side}_{name}": size for name, size in sizes.items() for side in ("encoder", "decoder")}
        config = transformers.WhisperConfig(d_model=32, max_source_positions=50, **both)  # one second at a time
        processor = transformers.WhisperFeatureExtractor()
        return save_toy(folder, lambda: transformers.WhisperForConditionalGeneration(config), processor)
    config = transformers.ParakeetCTCConfig(encoder_config=PARAKEET)
    processor = transformers.ParakeetFeatureExtractor(feature_size=128)
    return save_toy(folder, lambda: transformers.ParakeetForCTC(config), processor)


def read_chats(file: str | Path) -> list[list[dict[str, Any]]]:
    return [json.loads(line)["messages"] for line in Path(file).read_text().splitlines()]


def whole_video(file: Path) -> tuple[Any, VideoMetadata]:
    """Every frame, for a processor to choose from."""
    with av.open(file) as video:
        fps = float(video.streams.video[0].average_rate)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
    count, height, width, _ = frames.shape
    return frames.transpose(0, 3, 1, 2), VideoMetadata(count, fps, width, height, count / fps)


def processed(processor: Any, chats: list[list[dict[str, Any]]], folder: Path) -> dict[str, Tensor]:
    """One exchange each, padded on the right and labelled without Bridge's encoder."""
    parts = [part for chat in chats for part in chat[0]["content"] if "path" in part]
    files: dict[str, list[Path]] = {"image": [], "video": [], "audio": []}
    for part in parts:
        files[part["type"]].append(folder / part["path"])
    media: dict[str, Any] = {
        "images": [Image.open(file).convert("RGB") for file in files["image"]],
        "audio": [soundfile.read(file, dtype="float32")[0] for file in files["audio"]],
    }
    media = {name: values for name, values in media.items() if values}
    if files["video"]:
        frames, metadata = zip(*map(whole_video, files["video"]), strict=True)
        media |= {"videos": list(frames), "video_metadata": list(metadata)}
        if not processor.video_processor.do_sample_frames:  # an export samples by itself
            media |= {"do_sample_frames": True, "fps": 2.0}
    texts = [processor.apply_chat_template(chat) for chat in chats]
    inputs = dict(processor(text=texts, **media, padding=True, padding_side="right", return_tensors="pt"))
    if "video_second_per_grid" in inputs:  # Qwen2.5-Omni's processor assumes its rate, also where it took more frames
        seconds = torch.tensor([video.total_num_frames / video.fps for video in media["video_metadata"]])
        inputs["video_second_per_grid"] = seconds / inputs["video_grid_thw"][:, 0]
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    for row, (chat, text) in enumerate(zip(chats, texts, strict=True)):
        reply = text.removeprefix(processor.apply_chat_template(chat[:1], add_generation_prompt=True)).rstrip("\n")
        end = int(inputs["attention_mask"][row].sum()) - 1  # a newline follows the end of the turn
        trained = slice(end - len(processor.tokenizer.encode(reply, add_special_tokens=False)), end)
        inputs["labels"][row, trained] = inputs["input_ids"][row, trained]
    return {name: value.to(device_type()) for name, value in inputs.items()}


def _stored_type(folder: str | Path) -> str:
    return json.loads(Path(folder, "config.json").read_text())["model_type"]


def _released_omni_config(folder: str | Path) -> Any:
    """transformers' class knows the released keys, though its auto classes do not know the released type."""
    stored = json.loads(Path(folder, "config.json").read_text())
    del stored["model_type"], stored["auto_map"], stored["sound_config"]["model_type"]
    return transformers.NemotronH_Omni_Reasoning_V3_Config(**stored)


def load_image_text(folder: str | Path) -> tuple[Any, Any]:
    """The model, which must find every weight and no other, and its processor."""
    kind: Any = transformers.AutoModelForMultimodalLM
    options = {"trust_remote_code": False}
    stored_type = _stored_type(folder) if Path(folder).is_dir() else ""
    if "_Nano_Omni_" in stored_type:
        options["config"] = _released_omni_config(folder)
    if stored_type == "qwen2_5_omni":
        kind = transformers.Qwen2_5OmniThinkerForConditionalGeneration
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    report["unexpected_keys"] = [
        key for key in report["unexpected_keys"] if not key.startswith(("talker", "token2wav"))
    ]
    assert not any(report.values()), report
    return model.to(device_type()).eval(), transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def mean_loss(model: Any, processor: Any, file: str | Path, rows: slice) -> Tensor:
    """Over the rows' labels, one row at a time."""
    batches = [processed(processor, [chat], Path(file).parent) for chat in read_chats(file)[rows]]
    counts = [(batch["labels"] >= 0).sum() for batch in batches]
    totals = [model(**batch, use_cache=False).loss * count for batch, count in zip(batches, counts, strict=True)]
    return sum(totals) / sum(counts)


class _SeenError(Exception):
    pass


def at_start(config: ConfigContainer, look: Any) -> Any:
    """What `look(state)` gives for the model as `config` would start it. Trains nothing."""
    seen = []

    class Probe(Callback):
        def on_train_start(self, state: GlobalState) -> None:
            seen.append(look(state))
            raise _SeenError

    with contextlib.suppress(_SeenError):
        train(config, [Probe()])
    return seen[0]


def byte_sum(completions: list[Any], **_: Any) -> list[float]:
    """A reward that tells a toy's random replies apart."""
    return [float(sum(str(completion).encode()) % 7) for completion in completions]
