from bridge.models.nemotron_omni import tiny
from harness.docs import run_page
from harness.omni import write_tower


def test_the_page_runs(tmp_path, monkeypatch, toy_model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recordings").mkdir()
    for digit, pitch in enumerate(("low", "high")):
        tiny.write_tone(tmp_path / f"recordings/{digit}_ada_5.wav", pitch, 0.2, rate=8000)
    tiny.write_tone(tmp_path / "new.wav", "low", 0.2)
    tiny.picture("red", 40, 40).save("photo.jpg")
    files = tiny.tiny_files()
    toys = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": toy_model(),
        "openai/whisper-tiny": write_tower(tmp_path / "whisper", "whisper"),
        "HuggingFaceTB/SmolVLM-256M-Instruct": files / "llava",
        "{do_image_splitting: false}": "{do_center_crop: true}",
        "pictures.jsonl": files / "pictures.jsonl",
        "nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16": files / "nemotron",
        "mixed.jsonl": files / "mixed.jsonl",
        "parallel.expert=8 --nproc 8": "train.steps=1",
        "bridge train omni-tiny": "bridge train omni-tiny train.steps=1",
        "--prompt": "--max-new-tokens 2 --prompt",
    }
    assert run_page("docs/omni.md", toys) >= 10
    assert (tmp_path / "digits-model/projectors.safetensors").is_file()
