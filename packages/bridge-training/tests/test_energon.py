"""What Energon's users have, indexed and streamed. Energon's own loader says what each dataset holds."""

import json
import os
import pickle
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from megatron.energon import WorkerConfig, get_loader, get_val_dataset

from bridge.data.energon.stores import StorePath
from bridge.errors import UserError
from harness.data import open_dataset
from harness.energon import energon_prepare, local_s3, write_metadataset, write_shards
from harness.streams import open_stream, text_of, texts_of

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")


def indexed(train, count):
    rows = open_dataset(train, loss_on="all").train.take(0, count)
    return [text_of(rows[place]) for place in range(count)]


def streamed(train, count):
    return texts_of(open_stream(train, shuffle=False).feed(0, count), range(1, 2))


@pytest.fixture(params=[indexed, streamed])
def read(request):
    """The texts of the first rows, in file order."""
    return request.param


def documents(name, shards=2, rows=4):
    return [[{"txt": f"{name} {shard} {row}"} for row in range(rows)] for shard in range(shards)]


def texts(name, shards=2, rows=4):
    return [sample["txt"] for shard in documents(name, shards, rows) for sample in shard]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    for name in "ab":
        energon_prepare(write_shards(folder / name, documents(name)))
    return folder


def edit_split(folder, **changes):
    path = folder / ".nv-meta/split.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes))


def test_a_field_map_and_exclusions_give_what_energon_gives(read, tmp_path):
    def sample(name, row):
        return {"meta.json": {"parts": [{"body": f"{name} {row}"}]}, "extra.pickle": b"never read"}

    folder = write_shards(tmp_path / "set", [[sample(name, row) for row in range(4)] for name in "xyz"])
    energon_prepare(folder, "--sample-type", "TextSample", "--field-map", '{"text": "txt,meta.json[parts][0][body]"}')
    edit_split(folder, exclude=["s1.tar", "s0.tar/0-01", "s2.tar/2-0{2..3}"])
    config = WorkerConfig(rank=0, world_size=1, num_workers=0)
    dataset = get_val_dataset(folder, split_part="train", worker_config=config, batch_size=None)
    expected = [sample.text for sample in get_loader(dataset)]
    assert expected == ["x 0", "x 2", "x 3", "z 0", "z 1"]
    assert read(folder, 10) == expected * 2


def test_an_index_follows_a_changed_exclusion(tmp_path):
    folder = energon_prepare(write_shards(tmp_path / "set", documents("a")))
    assert len(open_dataset(folder).train) == 8
    edit_split(folder, exclude=["s0.tar/0-01"])
    assert len(open_dataset(folder).train) == 7


def test_a_field_that_a_sample_lacks_is_named(read, tmp_path):
    folder = write_shards(tmp_path / "set", documents("a"))
    energon_prepare(folder, "--sample-type", "TextSample", "--field-map", '{"text": "json[body]"}')
    with pytest.raises(UserError, match=r"s\d.tar, row 1: lacks json\[body\], which the dataset's field_map names"):
        read(folder, 1)


def test_nothing_in_a_dataset_is_run_or_unpickled(read, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = energon_prepare(write_shards(tmp_path / "set", documents("a")))
    (folder / ".nv-meta/loader.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    (folder / ".nv-meta/dataset.yaml").write_text("__module__: loader\n__class__: Own\nsample_loader: loader.py:load")
    assert read(folder, 8) == texts("a")
    assert any("sample_loader is code, and is not run" in notice for notice in open_stream(folder).notices())

    folder = write_shards(tmp_path / "pickles", [[{"pickle": pickle.dumps(Marker())}]])
    energon_prepare(folder, "--sample-type", "TextSample", "--field-map", '{"text": "pickle"}')
    with pytest.raises(UserError, match="nothing else in a shard is decoded"):
        read(folder, 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("answers", ["red", ["red", "crimson"]])
def test_a_question_is_answered_by_its_first_answer(read, tmp_path, answers):
    folder = write_shards(tmp_path / "set", [[{"json": {"q": "Colour?", "a": answers}}]])
    energon_prepare(folder)
    fields = {"context": "json[q]", "answers": "json[a]"}
    (folder / ".nv-meta/dataset.yaml").write_text(json.dumps({"__class__": "VQAWebdataset", "field_map": fields}))
    assert read(folder, 1)[0].split() == ["user", "Colour?", "assistant", "red"]


@pytest.mark.parametrize("name", ["../s0.tar", "/s0.tar"])
def test_a_dataset_names_no_shard_outside_itself(read, tmp_path, name):
    folder = energon_prepare(write_shards(tmp_path / "set", documents("a")))
    edit_split(folder, split_parts={"train": [name]})
    with pytest.raises(UserError, match="outside the dataset"):
        read(folder, 1)


@pytest.mark.parametrize("name", ["../../a.png", "../../../tmp/a.png", "/tmp/a.png"])
def test_a_path_in_a_store_stays_in_its_bucket(name):
    with pytest.raises(UserError, match="leads out of the object store"):
        (StorePath("s3://bucket/data") / name).resolve()


def test_a_metadataset_may_name_plain_files(read, prepared):
    assert read(write_metadataset(prepared / "plain.yaml", train={"path": "a/s0.tar"}), 4) == texts("a", shards=1)


def test_braces_name_shards(read, prepared):
    assert read(f"{prepared}/{{a,b}}/s{{0..1}}.tar", 16) == texts("a") + texts("b")
    with pytest.raises(UserError, match=r"s2\.tar matches no file"):
        read(f"{prepared}/a/s{{0..2}}.tar", 1)


def shares(read, train):
    return Counter(text[0] for text in read(train, 80))


def test_metadatasets_blend_by_weight_and_nest(read, prepared):
    blend = write_metadataset(prepared / "blend.yaml", train={"blend": [{"path": "a", "weight": 3}, {"path": "./b"}]})
    assert shares(read, blend) == {"a": 60, "b": 20}
    first_version = prepared / "old.yaml"
    first_version.write_text("splits:\n  train:\n    datasets:\n    - path: blend.yaml\n    - {path: b, weight: 1}")
    assert shares(read, first_version) == {"a": 30, "b": 50}
    assert shares(read, [{"path": blend, "weight": 1}, {"path": prepared / "a", "weight": 1}]) == {"a": 70, "b": 10}


def test_a_metadataset_repeats_datasets_and_names_their_splits(read, prepared):
    repeated = {"blend_epochized": [{"path": "a", "repetitions": 2}, {"path": "b"}]}
    held = {"blend": [{"path": "b", "split_part": "train", "weight": 5}]}
    path = write_metadataset(prepared / "epochs.yaml", train=repeated, val=held)
    assert read(path, 24) == texts("a") * 2 + texts("b")
    assert len(open_stream(path, validation=path).validation) == 8


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"join": [{"path": "a"}], "joiner": {"__module__": "os", "__function__": "abort"}}, "its joiner is code"),
        ({"blend": [{"path": "a", "subset": {"range": ["0%", "50%"]}}]}, "uses `subset`"),
        ({"blend": [{"path": "a", "wieght": 2}]}, "blend.0.wieght"),
        ({"blend": [{"path": "a", "weight": -1}]}, "blend.0.weight"),
        ({"blend": [{"path": "a", "weight": 0}]}, "no dataset counts"),
        ({"blend": [{"path": "bad.yaml"}]}, "include each other"),
        ({"blend": [{"path": "c"}]}, "c"),
        ({"blend_epochized": [{"path": "a", "repetitions": 1.5}]}, "whole number"),
        ({}, "needs one of path"),
        ("a", "no Energon metadataset"),
    ],
)
def test_a_metadataset_that_cannot_be_followed_says_why(prepared, train, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write_metadataset(prepared / "bad.yaml", train=train))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with local_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


def test_an_object_store_gives_what_the_disk_does(read, prepared, s3, tmp_path):
    write_metadataset(prepared / "both.yaml", train={"blend_epochized": [{"path": "a"}, {"path": "../data/b"}]})
    url = s3.upload(prepared)
    for train in (f"{url}/both.yaml", f"{url}/{{a,b}}/s{{0..1}}.tar", f"{url}/*/s?.tar"):
        assert read(train, 16) == texts("a") + texts("b")
    assert read("s3://" + url.split("/", 3)[3] + "/a", 8) == texts("a")

    rows = [{"text": f"{number} " + "long " * 300} for number in range(1500)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows[:20]), tmp_path / "b.parquet", row_group_size=5)
    (tmp_path / "c.csv").write_text("text\nlast")
    assert read(s3.upload(tmp_path), 1521) == [row["text"] for row in rows + rows[:20]] + ["last"]


def test_an_index_follows_a_changed_object(s3, tmp_path):
    (tmp_path / "a.csv").write_text("text\none")
    url = s3.upload(tmp_path)
    assert indexed(f"{url}/a.csv", 1) == ["one"]
    s3.client.put_object(Bucket=url.split("/")[3], Key="data/a.csv", Body=b"text\nanother")
    assert indexed(f"{url}/a.csv", 1) == ["another"]


def test_a_mistaken_url_gets_one_message(read, s3, tmp_path):
    (tmp_path / "a.csv").write_text("text\none")
    with pytest.raises(UserError, match=r"b.csv matches no file"):
        read(f"{s3.upload(tmp_path)}/b.csv", 1)
    with pytest.raises(UserError, match=r"msc://unknown/a.*cannot be reached.*unknown"):
        read("msc://unknown/a", 1)
