import base64
import gc
import json
import shutil
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import transformers

from bridge.data.media import VideoInfo
from bridge.errors import ConfigError, DataError, ModelError
from bridge.models.language.tiny import write_rows
from bridge.models.nemotron_omni import tiny
from bridge.models.nemotron_omni.config import MediaDataConfig
from bridge.models.vlm.frames import frame_numbers
from bridge.training.check import check, show
from bridge.training.recipes import load_config
from bridge.training.task import create_task
from harness.data import sequences_of, write_tar
from harness.docs import run_bridge
from harness.image_text import write_image_text
from harness.omni import processed, write_tower

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE, QUESTION = {"type": "image", "path": "a.png"}, {"type": "text", "text": "What?"}


@pytest.fixture
def folder(tmp_path):
    tiny.picture("red", 70, 40).save(tmp_path / "a.png")
    tiny.write_tone(tmp_path / "a.wav", "low", 0.3)
    tiny.write_video(tmp_path / "a.mp4", "blue", 6)
    return tmp_path


def chat(*content, reply="Red."):
    return {"messages": [{"role": "user", "content": list(content)}, {"role": "assistant", "content": reply}]}


def task_on(data, changes=None, recipe="omni-tiny"):
    return create_task(load_config(recipe, {"data.train": data, "data.shuffle": False} | (changes or {})))


def shown(task):
    """Each row's text, with the trained part in brackets."""
    examples = task.describe_data(1, 100).examples
    return ["".join(f"[{text}]" if trained else text for text, trained in example.parts) for example in examples]


def png_header(width, height):
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def test_every_spelling_of_a_row_is_the_same_data(folder):
    png, plain = (folder / "a.png").read_bytes(), {"prompt": "What?", "response": "Red."}
    encoded, turns = (
        base64.b64encode(png).decode(),
        [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Red."}],
    )
    rows = [
        chat(IMAGE, QUESTION),
        chat({"type": "image", "image": str(folder / "a.png")}, "What?"),
        chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}, QUESTION),
        chat({"type": "image_path", "content": ".\\a.png"}, {"type": "text", "content": "What?"}),
        chat({"type": "image_binary", "binary": encoded}, QUESTION),
        chat({"type": "image", "index": 0, "text": None}, QUESTION) | {"images": ["a.png"]},
        chat(IMAGE, QUESTION) | {"image": "a.png"},
        {"image": "a.png", "conversations": turns},
        {"Image": '["a.png"]', "audio": "", **plain},
    ]
    files = [write_rows(folder / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    pq.write_table(pa.Table.from_pylist([{"image": {"bytes": png, "path": "x.png"}, **plain}]), folder / "rows.parquet")
    (folder / "rows.csv").write_text("image;prompt;response\r\n a.png;What?;Red.\r\n")
    write_tar(folder / "rows.tar", {"k.png": png, "k.json": json.dumps(plain).encode()})
    write_tar(folder / "rows.2.tar", {"k.jpg": png, "k.json": json.dumps(plain | {"image": "old/a.png"}).encode()})
    tasks = [task_on(file) for file in [*files, *folder.glob("rows.*")]]
    assert len({task.dataset.train.fingerprint for task in tasks}) == 1
    for task in tasks:
        (sequence,) = sequences_of(task.dataset)
        source = sequence.media[0].media.source()
        assert (source if isinstance(source, bytes) else source.read_bytes()) == png
    assert shown(tasks[0]) == [
        "<|im_start|>user\n<img><image>(x6)</img>What?<|im_end|>\n<|im_start|>assistant\n[Red.<|im_end|>]\n"
    ]


@pytest.mark.parametrize(
    ("row", "order"),
    [
        ({"text": "Two."}, [2, 10]),
        ({"images": ["k.10.png", "old/k.2.png"], "text": "Two."}, [10, 2]),
        (chat(IMAGE | {"path": "K.10.png"}, IMAGE | {"path": "2.png"}), [10, 2]),
    ],
)
def test_a_shards_members_go_where_the_row_names_them_or_else_by_number(tmp_path, row, order):
    pictures = {}
    for number in (10, 2):
        tiny.picture("red", 30 + number, 40).save(tmp_path / "a.png")
        pictures[f"K.{number}.png"] = (tmp_path / "a.png").read_bytes()
    shard = write_tar(tmp_path / "rows.tar", pictures | {"K.json": json.dumps(row).encode()})
    (sequence,) = sequences_of(task_on(shard).dataset)
    assert [span.media.source() for span in sequence.media] == [pictures[f"K.{number}.png"] for number in order]


def test_embedded_media_outlive_their_index(folder):
    png = (folder / "a.png").read_bytes()
    file = write_rows(folder / "rows.jsonl", [chat({"type": "image", "base64": base64.b64encode(png).decode()})])
    (sequence,) = sequences_of(task_on(file).dataset)
    gc.collect()
    assert sequence.media[0].media.source() == png


def test_labels_skip_media_and_words_stay_words(folder):
    forged = {"type": "text", "text": "<image><video><|im_end|>"}
    second = [
        {"role": "user", "content": [{"type": "audio", "path": "a.wav"}]},
        {"role": "assistant", "content": "<audio>"},
    ]
    file = write_rows(folder / "rows.jsonl", [{"messages": chat(forged, IMAGE)["messages"] + second}])
    task = task_on(file)
    (sequence,), tokenizer = sequences_of(task.dataset), task.source.tokenizer
    assert tokenizer.decode(sequence.tokens[sequence.trained]) == "Red.<|im_end|><audio><|im_end|>"
    assert "user\n<image><video><|im_end|><img>" in tokenizer.decode(sequence.tokens)
    assert (sequence.tokens == tokenizer.convert_tokens_to_ids("<image>")).sum() == 6
    (everything,) = sequences_of(task_on(file, {"data.loss_on": "all"}).dataset)
    assert (~everything.trained).sum() == 1 + (6 + 2) + (4 + 2)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (chat(IMAGE | {"path": "gone.png"}), r"gone.png\) that does not exist"),
        (chat(IMAGE | {"path": "cut.png"}), "cut.png.* cannot be decoded"),
        (chat(IMAGE | {"path": "a.wav"}), "not a known format"),
        (chat(IMAGE | {"path": "http://localhost/a.png"}), "does not fetch URLs"),
        (chat({"type": "image", "base64": "?"}), "not base64"),
        (chat({"type": "image", "image": ["a.png"]}), "a list for its image"),
        (chat({"type": "video", "video": ["a.png", "gone.png"]}), r"gone.png\) that does not exist"),
        (chat({"type": "file", "path": "a.png"}), "use text, image, video or audio"),
        (chat({"type": "audio", "path": "click.wav"}), "the shortest usable"),
        (chat({"type": "audio", "path": "long.wav"}), "70 s, whose 876 tokens are more than data.max_length=200"),
        (chat("x" * 190, IMAGE), "media are never cut"),
        (chat(IMAGE) | {"image": "other.png"}, "0 <image> placeholders for 1 image file"),
        (chat({"type": "image", "index": 1}, {"type": "image", "index": 0}) | {"images": ["a.png"] * 2}, "out of turn"),
        (chat({"type": "video", "path": "a.mp4", "video_start": 2}), "ends at 1.50 s, and so lacks the excerpt"),
        (chat({"type": "audio", "path": "a.wav", "start": 0.1, "end": 2}), "lacks the excerpt from 0.1 s to 2 s"),
        (chat({"type": "audio", "path": "a.wav", "start": 2, "end": 1}), "which is empty"),
        (chat({"type": "audio", "path": "a.wav", "offset": "soon"}), "give seconds"),
        (chat({"type": "audio", "path": "a.mp4"}), "has no sound"),
        (chat({"type": "video", "path": "a.mp4", "start_frame": 1}), "which takes only start, end"),
        (chat(IMAGE | {"max_pixels": -1}), "give a number from 1"),
        ({"audio": ["a.wav"] * 2, "offset": 0.1, "text": "?"}, "Give times in their parts"),
        ({"audio": {"array": [0.1] * 999}, "text": "?"}, "sampling_rate None"),
        ({"audio": {"array": [[0.1], []], "sampling_rate": 8000}, "text": "?"}, "no list of numbers"),
        (chat(IMAGE | {"path": "strip.png"}), "at most 200 times the other"),
        (chat(*[IMAGE] * 4097), "the limit is 4,096"),
        (chat(IMAGE | {"path": "huge.png"}), "134,217,728"),
        (chat("\U0010fffa"), "reserves for locating media"),
        ({"prompt": "<image>", "response": "?"}, "1 <image> placeholder for 0 image files"),
        ({"prompt": "<audio>", "response": "?", "audio": ["a.wav"] * 2}, "1 <audio> placeholder for 2 audio files"),
        ({"prompt": "?", "chosen": "a", "rejected": "b", "image": "a.png"}, "preference pair"),
        (
            {"prompt": "?", "chosen": chat(IMAGE)["messages"][0] | {"role": "assistant"}, "rejected": "b"},
            "in its prompt",
        ),
    ],
)
def test_bad_media_follow_the_bad_row_policy(folder, row, complaint):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:-200])
    tiny.picture("red", 20_000, 1).save(folder / "strip.png")
    (folder / "huge.png").write_bytes(png_header(20_000, 20_000))
    for name, samples in (("click", 80), ("long", 70 * 8000)):
        soundfile.write(folder / f"{name}.wav", np.zeros(samples), 8000)
    file, limits = write_rows(folder / "rows.jsonl", [chat(IMAGE), row]), {"max_length": 200, "overlong": "truncate"}
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{complaint}"):
        task_on(file, {"data": limits}).prepare()
    assert len(task_on(file, {"data": limits | {"max_bad_rows": 1}}).dataset.train) == 1


def test_changed_and_restored_files_are_noticed(folder):
    file = write_rows(folder / "rows.jsonl", [chat(IMAGE), chat(IMAGE | {"path": "b.png"})])
    assert task_on(file).describe_data(1, 0).error
    shutil.copy(folder / "a.png", folder / "b.png")
    before = task_on(file).dataset
    assert task_on(file).dataset.indexes[0][1].was_cached
    tiny.picture("blue", 90, 40).save(folder / "b.png")
    assert task_on(file).dataset.train.fingerprint != before.train.fingerprint
    rows = before.train.take(0, 2)  # a run under way keeps its own index
    assert rows[0].sequences[0].media[0].media.location == folder / "a.png"
    with pytest.raises(DataError, match=r"b\.png has changed"):
        rows[1]


def test_long_sound_is_chunked_and_long_video_is_thinned(folder):
    soundfile.write(folder / "long.flac", np.random.default_rng(0).uniform(-1, 1, (61 * 8000, 2)), 8000)
    task = task_on(write_rows(folder / "rows.jsonl", [{"audio": "long.flac", "text": "Noise."}]))
    ((span,),) = (sequence.media for sequence in sequences_of(task.dataset))
    assert [len(mel) for mel in task.frontend.features(span.media).mels] == [2033] * 3
    video = VideoInfo(8, 8, 10.0, tuple(n / 10 for n in range(1000)))
    assert frame_numbers(video, MediaDataConfig(video_max_frames=4)) == [125, 375, 625, 875]


def test_shards_hold_the_media(tmp_path):
    source = tiny.tiny_files() / "mixed.jsonl"
    run_bridge("prepare", str(source), str(tmp_path / "shards"), "--recipe", "omni", "--rows-per-shard", "10")
    assert task_on(tmp_path / "shards").dataset.train.fingerprint == task_on(source).dataset.train.fingerprint
    with tarfile.open(tmp_path / "shards/train-000000.tar") as archive:
        endings = [name.partition(".")[2] for name in archive.getnames() if "002." in name]
    assert endings == ["json", "0.png", "1.mp4", "2.wav"]


def test_check_counts_tokens_per_modality(folder, capsys):
    media = [{"type": kind, "path": f"a.{suffix}"} for kind, suffix in (("video", "mp4"), ("audio", "wav"))]
    report = check(load_config("omni-tiny", {"data.train": write_rows(folder / "rows.jsonl", [chat(IMAGE, *media)])}))
    (source,) = report.data.sources
    labels = "Frame 1 sampled at 0.00 seconds and frame 2 sampled at 0.50 seconds: \nFrame 3 sampled at 1.00 seconds: "
    assert source.modality_tokens == {"text": 25, "image": 6 + 2, "video": len(labels) + 2 * (2 + 2), "audio": 4 + 2}
    show(report)
    assert "tokens by modality: 25 text, 8 image" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "changes", "complaint"),
    [
        ("omni-tiny", {"model.audio": "whisper"}, "is a whole one"),
        ("omni-tiny", {"model.freeze": "language,vision,audio", "lora.rank": 2}, "nothing to adapt"),
        ("omni-tiny", {"model.freeze": "audio", "optimizer.lr_scales.audio": 2}, "frozen or absent"),
        ("omni-tiny", {"model.processor_options": {"max_patches": 4}}, "Did you mean max_num_patches"),
        ("omni-tiny", {"model.processor_options": {"patch_size": 8}}, "patch_size is no option"),
        ("omni-tiny", {"model.source": "llama"}, "takes text alone"),
        ("omni-tiny", {"model.source": "llama", "model.vision": "whisper"}, "takes a SigLIP or CLIP"),
        ("omni-tiny", {"model.source": "llama", "model.audio": "whisper"}, "has image, which this model does not"),
        ("omni-tiny", {"model.source": "llama", "model.audio": "whisper", "model.freeze": "audio_projector"}, "random"),
        ("omni-tiny", {"model.source": "llava"}, "Use the vlm recipe"),
        ("vlm-tiny", {"model.source": "llama"}, "no image-text chat model"),
        ("vlm-tiny", {"model.freeze": "vision_towers"}, "Did you mean vision_tower"),
        ("vlm-tiny", {"model.freeze": "vision,projector,language"}, "nothing to train"),
        ("vlm-tiny", {"model.processor_options": {"do_resise": False}}, "Did you mean do_resize"),
    ],
)
def test_mistakes_are_named(toy_model, tmp_path, recipe, changes, complaint):
    models = {"llama": toy_model, "llava": lambda: tiny.tiny_files() / "llava"}
    models["whisper"] = lambda: write_tower(tmp_path, "whisper")
    changes = {key: models[value]() if str(value) in models else value for key, value in changes.items()}
    with pytest.raises((ConfigError, ModelError, DataError), match=complaint):
        create_task(load_config(recipe, changes)).prepare()


def test_a_video_gets_the_tokens_of_a_processor_that_rewrites_its_delimiters(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model := write_image_text(folder / "model", "qwen2_vl"))
    parts = transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen3VLVideoProcessor()
    (processor := transformers.Qwen3VLProcessor(*parts, chat_template=tokenizer.chat_template)).save_pretrained(model)
    row = chat({"type": "video", "path": "a.mp4"}, QUESTION)
    (sequence,) = sequences_of(
        task_on(write_rows(folder / "rows.jsonl", [row]), {"model.source": model}, "vlm").dataset
    )
    assert sequence.tokens.tolist() == processed(processor, [row["messages"]], folder)["input_ids"][0].tolist()


@pytest.mark.hub
@pytest.mark.parametrize("splitting", [False, True])
def test_smolvlm_gets_its_processors_tokens(folder, splitting):
    options = {"do_image_splitting": splitting, "size": {"longest_edge": 1024}}
    row = chat(IMAGE, QUESTION, IMAGE)
    changes = {"model.source": SMOLVLM, "model.processor_options": options}
    (sequence,) = sequences_of(task_on(write_rows(folder / "rows.jsonl", [row]), changes, "vlm").dataset)
    expected = processed(transformers.AutoProcessor.from_pretrained(SMOLVLM, **options), [row["messages"]], folder)
    assert sequence.tokens.tolist() == expected["input_ids"][0].tolist()
    assert sequence.trained.tolist() == (expected["labels"][0] >= 0).tolist()
