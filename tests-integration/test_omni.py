import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from bridge.models.language.tiny import write_rows
from bridge.models.nemotron_omni import tiny
from bridge.models.nemotron_omni.names import nemotron_names
from bridge.nn.weights import Renamed, StoredWeights
from bridge.training import nemotron_omni_step
from bridge.training.export import export, generate
from bridge.training.loop import compute_gradients
from bridge.training.overrides import override
from bridge.training.sampling import Request
from bridge.training.task import create_task
from bridge.training.verify import verify
from harness.marks import slow
from harness.omni import at_start, load_image_text, mean_loss, processed, read_chats, write_tower
from harness.runs import assert_same_run, column, load_plainly, stored_tensors


@pytest.fixture(scope="module")
def files():
    return tiny.tiny_files()


@pytest.fixture(scope="module")
def omni(configure, files):
    return lambda changes=None: configure({"model.source": files / "nemotron"} | (changes or {}), recipe="omni-tiny")


@pytest.fixture(scope="module")
def chosen(files):
    """Some of the generated rows: 0 text, 1 image and clip, 2 all three kinds, 3 video, 4 two images, 5 clip."""

    def write(*rows):
        chats = read_chats(files / "mixed.jsonl")
        return write_rows(files / f"rows-{hash(rows)}.jsonl", [{"messages": chats[row]} for row in rows])

    return write


@pytest.fixture(scope="module")
def compose(omni, toy_model, tmp_path_factory):
    tower = functools.cache(lambda kind: write_tower(tmp_path_factory.mktemp(kind), kind))

    def config(decoder, vision, audio, changes=None):
        parts = {"model.source": toy_model(decoder), "model.vision": tower(vision), "model.audio": tower(audio)}
        return omni(parts | (changes or {}))

    return config


def collated(state):
    """The first step's rows, as the step module takes them."""
    rows = state.task.rows(1)
    return state.task.collated([rows[place] for place in range(len(rows))], state.runtime)


def logits_of(state, batch):
    state.model[0].eval()
    with torch.no_grad():
        return nemotron_omni_step.forward_step(state, iter([batch | {"labels": None}]), state.model[0])[0]


# The clip of row 13 has 80 mel frames, for which the two known rules count other numbers of tokens.
COMPARABLE = (0, 1, 3, 4, 5, 9, 13, 21)


def test_logits_and_gradients_match_transformers(omni, chosen, files, tmp_path):
    config = omni({"data.train": chosen(*COMPARABLE), "train.batch_size": len(COMPARABLE)})

    def look(state):
        batch = state.task.batch(1, state.runtime)
        logits = logits_of(state, collated(state))
        compute_gradients(state, batch)
        trained = ((p, piece) for p, pieces in state.layout.items() if p.requires_grad for piece in pieces)
        return (
            collated(state)["tokens"],
            logits,
            [(piece, piece.view(p.main_grad.view(-1))) for p, piece in trained],
        )

    tokens, logits, gradients = at_start(config, look)
    model, processor = load_image_text(files / "nemotron")
    rows = [processed(processor, [chat], files) for chat in read_chats(config.data.train)]
    assert tokens.tolist() == torch.cat([row["input_ids"] for row in rows], dim=1).tolist()
    expected = torch.cat([model(**row, use_cache=False).logits for row in rows], dim=1)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)

    mean_loss(model, processor, config.data.train, slice(None)).backward()
    assert sum(gradient.numel() for _, gradient in gradients) == model.num_parameters()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(tmp_path)  # which gives the gradients their stored names
    stored = Renamed(StoredWeights("gradients", [tmp_path / "model.safetensors"]), nemotron_names)
    for piece, gradient in gradients:
        torch.testing.assert_close(gradient.cpu(), stored.read(piece), atol=1e-6, rtol=1e-3, msg=piece.name)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_padded_batch_of_raw_pixel_values_matches_transformers(omni, files, side):
    model, processor = load_image_text(files / "nemotron")
    inputs = processed(processor, [read_chats(files / "mixed.jsonl")[row] for row in (1, 0, 4, 5)], files)
    expected, real = model(**inputs, use_cache=False), inputs["attention_mask"].bool()
    shifts = (~real).sum(1).tolist() if side == "left" else [0] * len(real)

    def moved(rows):
        return torch.stack([row.roll(shift) for row, shift in zip(rows, shifts, strict=True)])

    labels = moved(inputs["labels"].roll(-1, 1))
    junk = torch.where(inputs["input_features_mask"][..., None], inputs["input_features"], 9.0)
    batch = {
        "input_ids": moved(inputs["input_ids"]),
        "labels": labels,
        "loss_mask": (labels >= 0).float(),
        "pixel_values": inputs["pixel_values"],
        "imgs_sizes": inputs["image_grid_hw"] * 16,
        "sound_clips": junk,
        "sound_length": inputs["input_features_mask"].sum(1),
    }

    def look(state):
        def masked(**given):
            return state.model[0](**given | {"attention_mask": moved(real)})

        step = functools.partial(nemotron_omni_step.forward_step, state)
        with pytest.raises(ValueError, match="placeholders for"):
            step(iter([batch | {"sound_length": batch["sound_length"] // 2}]), state.model[0])
        losses, loss_function = step(iter([batch]), masked if side == "left" else state.model[0])
        return losses.shape, loss_function(losses)

    shape, (total, count, _) = at_start(omni(), look)
    assert shape == labels.shape
    assert (total / count).item() == pytest.approx(expected.loss.item(), abs=1e-4)


def test_an_odd_frame_is_repeated_and_one_frame_is_still_a_video(omni, tmp_path):
    for frames in (1, 3):
        tiny.write_video(tmp_path / f"{frames}.webm", "red", frames, fps=1)
    rows = [{"video": f"{frames}.webm", "text": "red"} for frames in (1, 3)]
    config = omni({"data.train": write_rows(tmp_path / "rows.jsonl", rows), "train.batch_size": 2})

    def look(state):
        batch = collated(state)
        assert batch["num_frames"].tolist() == [2, 4]
        pixels = batch["visual_inputs"].pixel_values
        odd = {"pixel_values": pixels[:, : pixels.shape[1] // 6 * 5], "imgs_sizes": batch["imgs_sizes"][:5]}
        return logits_of(state, batch), logits_of(state, batch | odd | {"num_frames": torch.tensor([2, 3])})

    torch.testing.assert_close(*at_start(config, look))


def test_the_export_is_the_trained_model_in_transformers(omni, chosen, run, files, tmp_path):
    config = omni({"data.train": chosen(*COMPARABLE), "train.batch_size": 4, "checkpoint.every": 2})
    steps = run(config)
    export(config.output, tmp_path / "export", step=2)
    assert stored_tensors(tmp_path / "export").keys() == stored_tensors(files / "nemotron").keys()
    released, exported = (
        json.loads((f / "config.json").read_text()) for f in (files / "nemotron", tmp_path / "export")
    )
    assert (released["model_type"], exported["model_type"]) == ("NemotronH_Nano_Omni_Reasoning_V3", "nemotron_h_omni")
    assert released.keys() == exported.keys()
    assert exported["llm_config"]["hybrid_override_pattern"] == "ME*-"
    assert {file.name for file in (tmp_path / "export").glob("*.py")} == {"configuration.py", "modeling.py"}
    model, processor = load_image_text(tmp_path / "export")
    assert mean_loss(model, processor, config.data.train, slice(4)).item() == pytest.approx(steps[2]["loss"], abs=1e-4)

    chat = read_chats(config.data.train)[1]
    inputs = processed(processor, [chat], files)
    start = int((inputs.pop("labels")[0] >= 0).nonzero()[0])
    inputs |= {name: inputs[name][:, :start] for name in ("input_ids", "attention_mask")}
    expected = processor.decode(model.generate(**inputs, max_new_tokens=6)[0, start:], skip_special_tokens=True)
    image, clip = (files / part["path"] for part in chat[0]["content"][:2])
    assert generate(tmp_path / "export", [Request("What is there?", (image,), (clip,), max_new_tokens=6)]) == [expected]


def test_a_checkpoint_laid_out_like_the_released_one_passes_through(omni, run, tmp_path):
    source = tiny.write_nemotron(tmp_path / "model", text_config={"num_nextn_predict_layers": 1})
    tensors = {name: t for name, t in stored_tensors(source).items() if "layer_scale" not in name}
    for name in ("language_model.mtp.layers.0.norm.weight", "vision_model.radio_model.input_conditioner.norm_mean"):
        tensors[name] = torch.rand(3)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    (source / "processor_config.json").unlink()
    limits = {"min_num_patches": 8, "max_num_patches": 32, "video_target_num_patches": 16, "norm_mean": [0.4] * 3}
    own_code = {"auto_map": {"AutoImageProcessor": "configuration.Images"}, "image_processor_type": "Images"}
    (source / "preprocessor_config.json").write_text(json.dumps(limits | own_code))
    config = omni({"model.source": source, "model.trust_remote_code": True, "train.steps": 1, "optimizer.lr": 0})
    assert run(config)[0]["loss"] == pytest.approx(create_task(config).reference_loss(None, 1), abs=1e-4)
    export(config.output, tmp_path / "export")
    torch.testing.assert_close(stored_tensors(tmp_path / "export"), tensors, atol=0, rtol=0)
    assert json.loads((tmp_path / "export/preprocessor_config.json").read_text()) == limits | own_code
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export", trust_remote_code=False)
    assert processor.image_processor.max_num_patches == 32


@pytest.mark.parametrize("rows", [(0, 1), (0, 2), (2,)], ids=["text beside image and clip", "all kinds", "idle rank"])
def test_ranks_with_other_media_equal_one_process(omni, chosen, run, rows):
    changes = {"data.train": chosen(*rows), "train.batch_size": len(rows), "train.steps": 2, "parallel.overlap": True}
    assert_same_run(run(omni(changes), ranks=2), run(omni(changes)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tensor": 2}, slow({"pipeline": 2}), slow({"pipeline": 3})], ids=str)
def test_verify_passes(omni, run, layout):
    results = list(verify(omni({"parallel": layout}), launcher=run))
    assert [result.loss_difference is not None and result.holds for result in results] == [True] * 6


_PROJECTORS_ONLY = {"model.freeze": "language,vision,audio"}


@pytest.mark.parametrize(
    ("layout", "ranks", "changes"),
    [
        ({"context": 2}, 2, {}),
        ({"context": 2, "tensor": 2}, 4, {"model.recompute": True}),
        ({"expert": 2}, 2, _PROJECTORS_ONLY | {"train.batch_size": 2}),
        ({"pipeline": 2}, 2, _PROJECTORS_ONLY),
        ({"tensor": 2}, 2, {"lora.rank": 2}),
    ],
    ids=str,
)
def test_layouts_equal_one_process(omni, run, layout, ranks, changes):
    assert_same_run(run(omni(changes | {"parallel": layout}), ranks), run(omni(changes)))


def test_freezing_and_learning_rates_are_per_part(omni, run, files, tmp_path):
    changes = {"model.freeze": "audio,vision_projector", "optimizer.lr_scales": {"vision": 0.1, "audio_projector": 3}}
    config = omni(changes | {"train.steps": 1, "model.dropout": True})

    def look(state):
        model, kept = state.model[0].module.train(), []
        model.towers["audio"].register_forward_hook(lambda module, inputs, output: kept.append(output.grad_fn))
        compute_gradients(state, state.task.batch(1, state.runtime))
        return kept, {sense: any(m.training for m in tower.modules()) for sense, tower in model.towers.items()}

    assert at_start(config, look) == ([None], {"vision": True, "audio": False})
    run(config)
    export(config.output, tmp_path / "export")
    before, after = stored_tensors(files / "nemotron"), stored_tensors(tmp_path / "export")
    scales = {"language_model": 1, "vision_model": 0.1, "mlp1": 0, "sound_encoder": 0, "sound_projection": 3}
    for part, scale in scales.items():  # Adam's first step is the learning rate
        moved = max((after[name] - before[name]).abs().max() for name in before if name.startswith(part))
        assert float(moved) == pytest.approx(scale * config.optimizer.lr, rel=1e-2)


def test_lora_merges_loads_in_peft_and_continues(omni, chosen, run, files, tmp_path):
    data = {"data.train": chosen(*COMPARABLE), "train.batch_size": 4}
    config = omni(data | {"lora.rank": 2, "checkpoint.every": 2, "optimizer.lr": 1e-2})
    third = pytest.approx(run(config)[2]["loss"], abs=1e-4)
    export(config.output, tmp_path / "merged", step=2)
    export(config.output, tmp_path / "adapter", step=2, adapter=True)
    adapted = {name.split(".")[2] for name in stored_tensors(tmp_path / "adapter") if "lora_A" in name}
    assert adapted == {"language_model", "vision_model", "audio_tower"}
    base, processor = load_image_text(files / "nemotron")
    for model in (load_image_text(tmp_path / "merged")[0], PeftModel.from_pretrained(base, tmp_path / "adapter")):
        assert mean_loss(model, processor, config.data.train, slice(4)).item() == third
    assert run(omni(data | {"lora.adapter": tmp_path / "adapter", "train.steps": 1}))[0]["loss"] == third


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "changes"),
    [
        slow(("llama", "siglip", "whisper"), {"parallel.tensor": 2}),
        (("mixtral", "clip", "parakeet"), {"parallel.pipeline": 2, "lora.rank": 2, "model.audio_merge": 2}),
        slow(("gpt2", "clip", "whisper"), {"model.freeze": "vision"}),
    ],
    ids=str,
)
def test_a_composed_model_passes_verify(compose, run, parts, changes):
    results = list(verify(compose(*parts, changes), launcher=run))
    assert [result.loss_difference is not None and result.holds for result in results] == [True] * 6


def test_a_composed_export_trains_further_and_gains_a_tower(compose, omni, chosen, run, files, tmp_path):
    data = {"data.train": chosen(5, 11, 0), "train.batch_size": 3}
    both = compose("llama", "siglip", "whisper")
    config = override(both, data | {"model.vision": None, "checkpoint.every": 2})
    steps = run(config)
    export(config.output, folder := tmp_path / "export", step=2)
    load_plainly(folder / "language_model")
    kind = transformers.models.whisper.modeling_whisper.WhisperEncoder
    assert not any(kind.from_pretrained(folder / "audio_model", output_loading_info=True)[1].values())

    further = omni(data | {"model.source": folder, "model.vision": both.model.vision, "train.steps": 1})
    assert run(further)[0]["loss"] == pytest.approx(steps[2]["loss"], abs=1e-4)
    request = Request("?", audio=(files / "media/5-0.wav",), max_new_tokens=4)
    shutil.rmtree(Path(config.output, "checkpoints/step-3"))
    assert generate(folder, [request]) == generate(config.output, [request])


def test_a_composed_models_adapter_continues_and_loads_in_peft(compose, chosen, run, tmp_path):
    data = {"data.train": chosen(1, 4, 5), "train.batch_size": 3, "optimizer.lr": 1e-2}
    config = compose("llama", "siglip", "whisper", data | {"lora.rank": 2, "checkpoint.every": 2})
    steps = run(config)
    export(config.output, merged := tmp_path / "merged", step=2)
    export(config.output, adapter := tmp_path / "adapter", step=2, adapter=True)
    further = compose("llama", "siglip", "whisper", data | {"lora.adapter": adapter, "train.steps": 1})
    assert run(further)[0]["loss"] == pytest.approx(steps[2]["loss"], abs=1e-4)
    assert json.loads((adapter / "base_model.json").read_text())["audio"] == config.model.audio

    projectors = load_file(merged / "projectors.safetensors")
    base = torch.nn.ModuleDict({"language_model": load_plainly(config.model.source)})
    base["vision_model"] = transformers.SiglipVisionModel.from_pretrained(config.model.vision)
    base["audio_tower"] = transformers.WhisperModel.from_pretrained(config.model.audio).encoder
    for name, tensor in projectors.items():
        projector, layer, _ = name.split(".")
        if projector not in base:
            base[projector] = torch.nn.Sequential()
        base[projector].add_module(layer, torch.nn.ParameterDict({"weight": torch.zeros_like(tensor)}))
    folded = PeftModel.from_pretrained(base, adapter).merge_and_unload().cpu().state_dict()
    parts = {"language_model": "language_model", "vision_model": "vision_model", "audio_tower": "audio_model"}
    expected = {f"{part}.{name}": t for part, own in parts.items() for name, t in stored_tensors(merged / own).items()}
    torch.testing.assert_close({name: folded[name] for name in expected | projectors}, expected | projectors)


def test_whisper_equals_transformers_on_a_full_window_and_pads_no_shorter_clip(compose, tmp_path):
    for seconds in (1.0, 0.2, 2.5):
        tiny.write_tone(tmp_path / f"{seconds}.wav", "low", seconds)
    rows = [{"audio": f"{seconds}.wav", "text": "low"} for seconds in (1.0, 0.2, 2.5)]
    changes = {"data.train": write_rows(tmp_path / "rows.jsonl", rows), "train.batch_size": 3, "model.audio_merge": 1}
    config = compose("llama", "siglip", "whisper", changes)

    def look(state):
        batch = collated(state)
        encoder, clips = state.model[0].module.towers["audio"], batch["sound_clips"].to(state.runtime.device)
        return batch["sound_length"].tolist(), clips[0], encoder(encoder.items(clips, batch["sound_length"]))

    lengths, mel, features = at_start(config, look)
    assert lengths == [100, 20, 83, 83, 83]
    assert len(features) == 50 + 10 + 3 * 42
    whisper = transformers.WhisperModel.from_pretrained(config.model.audio).encoder.to(mel.device)
    torch.testing.assert_close(features[:50], whisper(mel.T[None]).last_hidden_state[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_composed", [False, True])
def test_bf16_follows_fp32(omni, compose, run, tmp_path, is_composed):
    config = functools.partial(compose, "llama", "clip", "whisper") if is_composed else omni
    narrow = config({"model.precision": "bf16", "train.steps": 2})
    assert column(run(narrow)) == pytest.approx(column(run(config({"train.steps": 2}))), rel=2e-2)
    export(narrow.output, tmp_path / "export")
    stored = stored_tensors(tmp_path / "export" / ("audio_model" if is_composed else ""))
    assert max(stored.values(), key=torch.numel).dtype == torch.bfloat16


def test_inspection_covers_the_towers(omni, run):
    config = omni({"tensor_inspect.enabled": True, "train.batch_size": 1, "train.steps": 2})
    run(config)
    logged = "".join(file.read_text() for file in Path(config.output).glob("inspect/**/*.jsonl"))
    assert all(name in logged for name in ("towers.vision.layers.0.linear_qkv", "towers.audio", "language_model"))
