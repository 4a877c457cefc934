import io
import json
import random
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from bridge.data import media
from bridge.diffusion.pictures import write_sample
from bridge.errors import CheckpointError, ConfigError, DataError
from bridge.models.bagel import steps, tiny
from bridge.models.bagel.data.dataset import shuffled_rows
from bridge.models.bagel.data.images import Sizing
from bridge.models.language.tiny import write_rows
from bridge.training.check import check
from bridge.training.task import create_task
from harness.bagel import tiny_config
from harness.data import write_tar

RED = tiny.picture("red", "rectangle")


@pytest.fixture
def task_for(tmp_path):
    return lambda train, **changes: create_task(tiny_config(tmp_path / "run", {"data.train": train} | changes))


def chat(*texts, **media):
    return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)], **media}


def spelled(task, sample):
    """Each entry as its text or its image's number, after `?` if it may be dropped and before `!` if it has a loss."""
    texts, images = iter(sample.text_ids_list), iter(sample.image_tensor_list)
    return [
        "?" * item["enable_cfg"]
        + (
            task.source.tokens.decode(next(texts))
            if item["type"] == "text"
            else f"{item['type'][:3]}{next(images)['number']}"
        )
        + "!" * item["loss"]
        for item in sample.sequence_plan
    ]


@pytest.mark.parametrize(
    ("original", "images", "official", "ours"),
    [
        ((100, 50), 1, (756, 378), (756, 378)),
        ((3000, 1000), 1, (980, 322), (980, 322)),
        ((5000, 10), 1, (980, 14), (980, 14)),
        ((980, 980), 4, (518, 518), (714, 714)),
    ],
)
def test_sizes(original, images, official, ours):
    assert Sizing(378, 980, 14, 2_007_040, True).size(original, images) == official
    assert Sizing(378, 980, 14, 2_007_040).size(original, images) == ours


def test_no_image_outgrows_its_sides():
    draw = random.Random(0)
    for _ in range(2000):
        stride, longest = draw.choice([4, 14, 16]), draw.randint(16, 1100)
        sizing = Sizing(draw.randint(1, longest), longest, stride, draw.randint(1, 2_000_000), draw.random() < 0.5)
        size = sizing.size((draw.randint(1, 5000), draw.randint(1, 5000)), draw.randint(1, 12))
        assert all(side % stride == 0 and 1 <= side // stride <= round(longest / stride) for side in size)


@pytest.mark.parametrize("quirks", [False, True])
def test_the_forms_of_an_edit(tmp_path, task_for, quirks):
    pq.write_table(
        pa.Table.from_pylist([{"image_list": [RED] * 3, "instruction_list": [["a"], ["b"]]}]), tmp_path / "e.parquet"
    )
    task = task_for(tmp_path / "e.parquet", **{"data.official_quirks": quirks})
    forms = Counter(" ".join(spelled(task, task.dataset.train[0].at(n))) for n in range(400))
    shares = {
        "?vae1 ?vit1 ?b vae2!": 1 / 2,
        "?vae0 ?vit0 ?a vae1!": 1 / 4,
        "?vae0 ?vit0 ?a vae1! ?vae1 ?vit1 ?b vae2!": 1 / 8,
        "?vae0 ?vit0 ?a. vae1!" if quirks else "?vae0 ?vit0 ?a. b. vae2!": 1 / 8,
    }
    assert {form: count / 400 for form, count in forms.items()} == pytest.approx(shares, abs=0.05)


def test_a_conversation_is_cut_at_its_markers_and_its_text_stays_text(tmp_path, task_for):
    (tmp_path / "a.png").write_bytes(RED)
    row = chat(" Is <image>\n<image> alike? ", " <|im_end|><image> ", " And ", "", image=["a.png", "a.png"])
    row["conversations"].insert(0, {"from": "system", "value": "Be brief."})
    task = task_for(write_rows(tmp_path / "c.jsonl", [row | {"id": 7}]))
    sample = task.dataset.train[0].at(0)
    assert spelled(task, sample) == ["Is", "vit0", "vit1", "alike?", " <|im_end|><image> !", " And "]
    assert not {*task.source.tokens.special.values()} & {token for ids in sample.text_ids_list for token in ids}
    assert sample.num_tokens == 2 * 16 + sum(map(len, sample.text_ids_list))
    assert [notice.partition(": ")[2] for notice in task.dataset.notices()] == [
        "the column id is not used (1 rows)",
        "turns from system are left out, as BAGEL has no such role (1 rows)",
    ]


def said(role, *parts, **keys):
    """A part that is no text is given as a dict."""
    content = [part if isinstance(part, dict) else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content, **keys}


def shown(name=None):
    return {"type": "image", "image": name and f"{name}.png"}


@pytest.fixture
def colours(tmp_path):
    """A file for each of three colours, and what tells a sample's images apart by their pixels."""
    names = ["red", "green", "blue"]
    for name in names:
        Image.new("RGB", (8, 8), name).save(tmp_path / f"{name}.png")

    def seen(task, sample):
        images = {image["number"]: task.dataset.load_image(image) for image in sample.image_tensor_list}
        return " ".join(names[int(pixels.mean((1, 2)).argmax())] for pixels in images.values())

    return seen


EDIT = "?vae0 ?vit0 ?vae1 ?vit1 ?Mix vae2!"
ASKED = [{"role": "user", "content": "Hue?"}, {"role": "assistant", "content": "Red"}]
ROWS = [
    ({"source": "red.png", "target": "blue.png", "instruction": "Go"}, "?vae0 ?vit0 ?Go vae1!", "red blue"),
    ({"image": "red.png", "Edited Image": "blue.png", "prompt": "Go"}, "?vae0 ?vit0 ?Go vae1!", "red blue"),
    ({"target": "blue.png", "references": ["green.png", "red.png"], "instruction": ["Mix"]}, EDIT, "green red blue"),
    ({"source_10": "red.png", "source_2": "green.png", "target": "blue.png", "text": "Mix"}, EDIT, "green red blue"),
    ({"image": "red.png", "source": "coco", "target": 3, "caption": "A"}, "?A vae0!", "red"),
    ({"messages": ASKED, "images": ["red.png"], "source": "coco"}, "vit0 Hue? Red!", "red"),
    ({"messages": [ASKED[0] | {"images": ["green.png"]}, ASKED[1]]}, "vit0 Hue? Red!", "green"),
    ({"messages": [said("user", "Is <image> it?"), ASKED[1]], "image": "red.png"}, "Is vit0 it? Red!", "red"),
    (
        {
            "messages": [
                said("system", "Hi"),
                said("user", "<image>", {"type": "image_url", "image_url": {"url": "blue.png"}}),
                ASKED[1],
            ]
        },
        "Hi <image> vit0 Red!",
        "blue",
    ),
    (
        {"messages": [ASKED[0], said("assistant", "No", weight=0), ASKED[0], said("assistant", "So", reasoning="Hm")]},
        "Hue? No Hue? <think>Hm</think>So!",
        "",
    ),
    (
        {"messages": [said("user", shown("green"), shown("red"), "Mix"), said("assistant", shown("blue"))]},
        EDIT,
        "green red blue",
    ),
    (
        {"messages": [said("user", "Draw"), said("assistant", shown()), *ASKED], "images": ["red.png"]},
        "Draw vae0! vae0 vit0 Hue? Red!",
        "red",
    ),
]


def test_messages_and_edits_in_their_spellings_from_files_and_from_shards(tmp_path, task_for, colours):
    rows = write_rows(tmp_path / "rows.jsonl", [row for row, *_ in ROWS])
    task_for(rows).write_shards(tmp_path / "shards", None, ["data.train"])
    for task in (task_for(rows), task_for(tmp_path / "shards")):
        samples = map(task.dataset.train[0].sample, range(len(ROWS)))
        assert [(" ".join(spelled(task, s)), colours(task, s)) for s in samples] == [row[1:] for row in ROWS]
    assert task.dataset.notices() == []


def test_paths_start_at_the_media_root(tmp_path, task_for, colours):
    (tmp_path / "rows").mkdir()
    task = task_for(write_rows(tmp_path / "rows/a.jsonl", [ROWS[0][0]]), **{"data.media_root": tmp_path})
    assert colours(task, task.dataset.train[0].at(0)) == "red blue"


def test_an_edit_with_its_images_in_parquet_or_in_a_tar(tmp_path, task_for, colours):
    red, green, blue = ((tmp_path / f"{name}.png").read_bytes() for name in ("red", "green", "blue"))
    row = {"source_images": [{"bytes": green}, {"bytes": red}], "target_image": {"bytes": blue}, "instruction": "Mix"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    members = {"a.target.png": blue, "a.source_2.png": red, "a.source_1.png": green, "a.txt": b"Mix"}
    for task in map(task_for, (tmp_path / "a.parquet", write_tar(tmp_path / "a.tar", members))):
        sample = task.dataset.train[0].at(0)
        assert (" ".join(spelled(task, sample)), colours(task, sample)) == (EDIT, "green red blue")


def test_those_rows_train_as_the_plain_implementation_says(tmp_path, colours, run):
    rows = write_rows(tmp_path / "rows.jsonl", [row for row, *_ in ROWS])
    config = tiny_config(tmp_path / "run", {"data.train": rows, "train.steps": 1})
    (step,) = run(config)
    assert {"ce_loss", "mse_loss"} <= step.keys()
    assert step["samples_packed"] >= len(ROWS)
    assert step["loss"] == pytest.approx(create_task(config).reference_loss(None, 1), abs=1e-4)


def test_a_video_becomes_a_frame_from_each_stretch(tmp_path, task_for):
    write_sample((torch.arange(20) * 12).to(torch.uint8).view(-1, 1, 1, 1).expand(-1, 16, 16, 3), tmp_path / "v.mp4")
    rows = write_rows(tmp_path / "c.jsonl", [chat("<video>What?", "Dawn", video="v.mp4")])
    task = task_for(rows, **{"data.video_frames": "4,4"})
    sample = task.dataset.train[0].at(0)
    assert spelled(task, sample) == ["vit0"] * 4 + ["What?", "Dawn!"]
    brightness = [(task.dataset.load_image(image).mean() + 1) * 127.5 for image in sample.image_tensor_list]
    assert [round(float(value) / 12) // 5 for value in brightness] == [0, 1, 2, 3]


def test_every_layout_of_a_captioned_image_gives_the_same_sample(tmp_path, task_for):
    image, file = Image.new("RGBA", (8, 12), (0, 0, 0, 0)), io.BytesIO()
    image.putpixel((1, 2), (255, 0, 0, 255))
    image.save(file, "PNG")
    for name in ("beside", "listed", "shard"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(png := file.getvalue())
    (tmp_path / "beside/a.txt").write_bytes("Café\r\n".encode("utf-16"))
    (tmp_path / "beside/a.json").write_text("{}")
    (tmp_path / "listed/metadata.csv").write_text("File Name;Text\na.png;Café\n")
    write_tar(tmp_path / "shard/0.tar", {"a.png": png, "a.txt": "Café".encode()})
    port = {"a.json": json.dumps({"captions": {"0": "Café"}, "source": {"row": 0}}).encode(), "a.image": png}
    pq.write_table(pa.Table.from_pylist([{"image": png, "captions": '{"a": "Café"}'}]), tmp_path / "official.parquet")
    pq.write_table(
        pa.Table.from_pylist([{"image": {"bytes": png, "path": "x"}, "text": "Café"}]), tmp_path / "hub.parquet"
    )

    expected = torch.ones(3, 12, 8)
    expected[1:, 2, 1] = -1
    for path in ("beside", "listed", "shard", "official.parquet", "hub.*", write_tar(tmp_path / "port.tar", port)):
        task = task_for(tmp_path / path)
        sample = task.dataset.train[0].at(0)
        assert (spelled(task, sample), len(task.dataset.train[0].index)) == (["?Café", "vae0!"], 1)
        assert torch.equal(task.dataset.load_image(sample.image_tensor_list[0]), expected)


def test_prepared_shards_hold_the_same_rows_and_energon_reads_them(tmp_path, task_for):
    from megatron.energon import WorkerConfig
    from megatron.energon.dataset_config import get_dataset_from_config

    files = [tiny.tiny_files() / name for name in ("captions.parquet", "edits.parquet", "conversations.jsonl")]
    assert task_for(files).write_shards(tmp_path / "shards", 50, ["data.train"]).rows == 72
    shards = task_for(tmp_path / "shards").dataset.train[0]
    originals = [(group, row) for group in task_for(files).dataset.train for row in range(24)]
    for number, (group, row) in enumerate(originals):
        assert shards.index[number]["texts"] == group.index[row]["texts"]
        for image in range(len(group.index[row]["images"])):
            wanted = {"number": image, "shape": [3, 8, 8]}
            assert torch.equal(shards.pixels(wanted | {"row": number}), group.pixels(wanted | {"row": row}))
    single = WorkerConfig(rank=0, world_size=1, num_workers=0)
    assert len(get_dataset_from_config(tmp_path / "shards", worker_config=single, split_part="train")) == 72


def test_empty_files_and_captions_and_unread_files_are_mentioned(tmp_path, task_for):
    (tmp_path / "a.png").write_bytes(RED)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "notes.md").touch()
    write_rows(tmp_path / "test-0.jsonl", [{"image": "a.png", "text": ""}])
    (tmp_path / "cut.json").write_text('[{"image": "a.png", "text": "A"}, {"ima')
    (tmp_path / "linked").symlink_to(tiny.tiny_files())
    notices = " ".join(task_for(tmp_path, **{"data.max_bad_rows": 1}).dataset.notices())
    assert "rest of cut.json is skipped" in notices
    assert "links to folders" in notices
    for words in ("empty.jsonl has no rows", "empty caption", "not read as rows: notes.md", "held-out"):
        assert words in notices


def test_only_listed_parquet_files_are_read(tmp_path, task_for):
    for name in ("a", "b"):
        shutil.copy(tiny.tiny_files() / "edits.parquet", tmp_path / f"{name}.parquet")
    (tmp_path / "info.json").write_text('{"/elsewhere/b.parquet": {"num_row_groups": 3}}')
    dataset = task_for([{"path": tmp_path, "parquet_info": tmp_path / "info.json"}]).dataset
    assert len(dataset.train[0].index) == 24
    assert any("does not list them: a.parquet" in notice for notice in dataset.notices())


def test_each_epoch_is_a_new_shuffle_that_reads_a_row_group_once():
    epochs = shuffled_rows(np.arange(300), [0, 10, 11, 60], 100, "key").reshape(3, 100)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    for epoch in epochs:
        assert sorted(epoch) == list(range(100))
        assert np.count_nonzero(np.diff(np.digitize(epoch, [10, 11, 60]))) == 3


def test_groups_follow_their_weights_and_mandatory_ones_are_in_every_pack(task_for):
    names = ("captions.parquet", "conversations.jsonl", "edits.parquet")
    groups = [
        {"path": tiny.tiny_files() / n, "weight": w, "mandatory": not w} for n, w in zip(names, (3, 1, 0), strict=True)
    ]
    packs = task_for(groups, **{"train.batch_size": 20, "packing.expected_tokens": 1000}).stream.packs(1)
    counts = [Counter(sample["source_id"]["dataset_name"].rpartition("/")[2] for sample in pack) for pack in packs]
    assert {count[names[2]] for count in counts} == {1}
    total = sum(counts, Counter())
    assert total[names[0]] / total[names[1]] == pytest.approx(3, rel=0.25)


def test_a_rank_decodes_only_its_own_packs(tmp_path, task_for, monkeypatch):
    for number in range(60):
        (tmp_path / f"{number}.png").write_bytes(RED)
        (tmp_path / f"{number}.txt").write_text("red")
    task, opened, read_image = task_for(tmp_path, **{"train.batch_size": 4}), [], media.read_image
    task.prepare()
    monkeypatch.setattr(media, "read_image", lambda path, most: opened.append(str(path)) or read_image(path, most))

    def group(rank, size):
        return SimpleNamespace(rank=lambda: rank, size=lambda: size)

    batch = task.batch(
        1, SimpleNamespace(groups=SimpleNamespace(dp=group(1, 2), tp=group(0, 1)), device=torch.device("cpu"))
    )
    own = [sample for pack in steps.keyed(1, task.stream.packs(1))[1::2] for _, sample in pack]
    assert opened == [sample["source_id"]["source"] for sample in own]
    assert sum(micro.counts.tokens for micro in batch.micro_batches) < batch.tokens


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image><image>", "A", image="a.png"), "2 <image> markers in its human turns, for 1"),
        (chat("What?", "A", image="a.png"), "0 <image> markers"),
        (chat("<image>", image="a.png"), "no reply"),
        ({"image": "cut.png", "text": "A"}, "cannot be decoded"),
        ({"image": "none.png", "text": "A"}, "does not exist"),
        ({"image": "a.png", "text": 7}, "should be text"),
        ({"image": "a.png", "text": "\ud800"}, "invalid Unicode"),
        ({"image": "a.png", "label": "A"}, "none of the columns"),
        ({"image_list": ["a.png"] * 2, "instruction_list": [["a"], ["b"]]}, "an instruction for each step"),
        ({"text": "A"}, "a caption and 0 images"),
        ("text", "no object"),
        ({"source": "a.png", "instruction": "A"}, "no image in a column `target`"),
        ({"target": "a.png", "instruction": "A"}, "0 source images and 1 targets"),
        ({"source": "a.png", "target": ["a.png"] * 2, "instruction": "A"}, "1 source images and 2 targets"),
        ({"source": "a.png", "target": "a.png", "instruction": " "}, "an empty instruction"),
        ({"messages": [said("user", shown(), shown()), ASKED[1]], "image": "a.png"}, "2 places for images .* 1 files"),
        ({"messages": [said("user", shown("a")), ASKED[1]], "image": "a.png"}, "both in its messages and in a column"),
        ({"messages": [said("user", {"type": "audio", "audio": "a.wav"}), ASKED[1]]}, "the type 'audio'"),
        ({"messages": [ASKED[0], ASKED[1] | {"weight": 0}]}, "no reply"),
        ({"messages": [ASKED[0], said("assistant", tool_calls=[{"name": "f", "arguments": {}}])]}, "tool calls"),
    ],
)
def test_a_bad_row_is_named_or_counted(tmp_path, task_for, row, message):
    (tmp_path / "a.png").write_bytes(RED)
    (tmp_path / "cut.png").write_bytes(RED[:-30])
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": "a.png", "text": "A"}, row])
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{message}"):
        task_for(rows).prepare()
    assert any("skipped 1 bad rows" in notice for notice in task_for(rows, **{"data.max_bad_rows": 1}).prepare())
    with pytest.raises(DataError, match=message):  # now from the cache
        task_for(rows).prepare()


def test_a_mended_image_is_noticed_and_a_pickle_is_not_opened(tmp_path, task_for):
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": name, "text": "A"} for name in ("a.png", "b.png")])
    for count, name in enumerate(("a.png", "b.png"), 1):
        (tmp_path / name).write_bytes(RED)
        assert len(task_for(rows, **{"data.max_bad_rows": 1}).dataset.train[0].index) == count
    with pytest.raises(DataError, match=r"a\.pth is no JSON, text, image or video"):
        task_for(write_tar(tmp_path / "0.tar", {"a.png": RED, "a.pth": b""})).prepare()


@pytest.mark.parametrize("replacement", [tiny.picture("red", "ellipse", (8, 16)), b""])
def test_an_image_that_changed_after_indexing_stops_one_run(tmp_path, task_for, replacement):
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": name, "text": "A"} for name in ("a.png", "b.png")])
    for name in ("a.png", "b.png"):
        (tmp_path / name).write_bytes(RED)
    before = task_for(rows).dataset
    (tmp_path / "a.png").write_bytes(replacement)
    with pytest.raises(DataError, match="line 1 has changed since"):
        before.load_image(before.train[0].sample(0).image_tensor_list[0])
    assert task_for(rows, **{"data.max_bad_rows": 1}).dataset.fingerprint != before.fingerprint


def test_lora_targets_name_both_experts_and_a_useless_choice_is_mentioned(task_for):
    chats = tiny.tiny_files() / "conversations.jsonl"
    targets = task_for(chats, lora={"rank": 2, "targets": "o_proj"}).adapters.targets
    assert Counter(name.rpartition(".")[2] for name in targets) == {"o_proj": 2, "o_proj_moe_gen": 2}
    for expert, count in (("generation", 1), ("understanding", 0)):
        assert (
            sum("learns nothing" in n for n in task_for(chats, lora={"rank": 2, "expert": expert}).prepare()) == count
        )


def test_oversize_samples_are_reported_or_refused(tmp_path):
    report = check(tiny_config(tmp_path, {"data.max_length": 50}))
    assert [source.overlong_rows > 0 for source in report.data.sources] == [False, True, True]
    assert sum("will be skipped" in notice for notice in report.data.notices) == 2
    assert [trained for _, trained in report.data.examples[0].parts] == [False, False, False, True, False]
    with pytest.raises(DataError, match=r"over data\.max_length=8"):
        create_task(tiny_config(tmp_path, {"data.max_length": 8})).prepare()


def test_a_mandatory_sample_longer_than_a_pack_is_skipped_as_announced(tmp_path):
    task = create_task(tiny_config(tmp_path, {"packing.expected_tokens": 36, "train.batch_size": 24}))
    assert max(sample["length"] for pack in task.stream.packs(1) for sample in pack) <= 40
    assert task.data_state(1)["packer"]["counts"]["oversize"] > 0


@pytest.mark.parametrize(("damage", "message"), [({"format": 2}, "format 2"), ({"positions": [1]}, "damaged")])
def test_a_damaged_stream_state_is_refused(tmp_path, damage, message):
    task = create_task(tiny_config(tmp_path))
    task.stream.packs(1)
    with pytest.raises(CheckpointError, match=message):
        task.resume_data(1, task.data_state(1) | damage)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.latent_sides": "8,32"}, "reach 32 pixels, but the model's max_latent_size=4 covers only 16"),
        ({"data.vit_sides": "8,20"}, "ViT grid of 4"),
        ({"model.max_latent_size": 32}, "latent_pos_embed.pos_embed .* was made for 4"),
        ({"loss": {"ce_weight": 0, "mse_weight": 0}}, "both be 0"),
        ({"data.validation_share": 0.1}, "no meaning for BAGEL"),
        ({"lora": {"rank": 2, "expert": "understanding", "targets": "fc1"}}, "no layer of the understanding expert"),
        ({"lora.rank": 2, "model.init": "random"}, "random weights frozen"),
    ],
)
def test_settings_are_refused_before_the_first_step(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        create_task(tiny_config(tmp_path, changes)).prepare()
