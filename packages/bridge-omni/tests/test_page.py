from bridge.models.nemotron_omni import tiny
from bridge.training.recipes import load_config
from harness.docs import blocks, run_page
from harness.omni import write_tower


def test_the_page_runs(tmp_path, monkeypatch, toy_model, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recordings").mkdir()
    for digit, pitch in enumerate(("low", "high")):
        tiny.write_tone(tmp_path / f"recordings/{digit}_ada_5.wav", pitch, 0.2, rate=8000)
    tiny.write_tone(tmp_path / "new.wav", "low", 0.2)
    tiny.picture("red", 40, 40).save("cat.jpg")
    (tmp_path / "pictures.jsonl").write_text(blocks("docs/omni.md", "json")[0])
    files = tiny.tiny_files()
    toys = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": toy_model(),
        "openai/whisper-tiny": write_tower(tmp_path / "whisper", "whisper"),
        "HuggingFaceTB/SmolVLM-256M-Instruct": files / "llava",
        "{do_image_splitting: false}": "{do_center_crop: true}",
        "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16": files / "nemotron",
        "mixed.jsonl": files / "mixed.jsonl",
        "parallel.expert=8 --nproc 8": "train.steps=1",
        "--prompt": "--max-new-tokens 2 --prompt",
    }
    only_real_models = ("<|im_start|>User:", "Assistant:", "<|audio_feature|>(x4)", "⟦four")
    assert run_page("docs/omni.md", toys, capture=capfd, unlike=only_real_models) == 15
    assert (tmp_path / "digits-model/projectors.safetensors").is_file()
    assert run_page("docs/omni-reference.md", {"mixed.jsonl": files / "mixed.jsonl"}) == 1


def test_the_tiny_recipe_keeps_to_the_toy_of_version_0_1_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setenv("BRIDGE_CACHE", str(tmp_path))
    (tmp_path / "tiny-omni-1").mkdir()
    assert load_config("omni-tiny").model.source == str(tmp_path / "tiny-omni-1/nemotron")
