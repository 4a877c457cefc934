import copy
import io
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch

from bridge.models.bagel.data import packing
from bridge.models.bagel.data.energon import BagelSample
from bridge.models.bagel.data.packing import BagelPacker, PackingError
from bridge.models.bagel.data.plans import cost, entry
from bridge.models.bagel.data.saving import PackerStateError
from harness.bagel import packing_case

CASES = ["mixed", "overflow", "frames", "sparse"]
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "start_of_image": 3, "end_of_image": 4}


class Repeating:
    def __init__(self, samples, pulled=0):
        self.samples, self.pulled = samples, pulled

    def __next__(self):
        self.pulled += 1
        return self.samples[(self.pulled - 1) % len(self.samples)]


def packer_for(case, pulled=None, **options):
    groups = case["groups"]
    readers = [Repeating(group["samples"], n) for group, n in zip(groups, pulled or itertools.repeat(0), strict=False)]
    weights, mandatory = ([group[key] for group in groups] for key in ("weight", "is_mandatory"))
    random.seed(case["python_seed"])
    np.random.seed(case["numpy_seed"])
    return BagelPacker(readers, weights, mandatory, case["special_tokens"], **case["packer_args"] | options)


def assert_identical(value, expected):
    assert type(value) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(value, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert value.keys() == expected.keys()
        for key in expected:
            assert_identical(value[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(value, expected, strict=True):
            assert_identical(*pair)
    else:
        assert value == expected


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def text(length, row=0, **flags):
    plan, metadata = [entry("text", **flags)], {"dataset_group": "texts", "source": row}
    return BagelSample(
        image_tensor_list=[], text_ids_list=[[9] * length], sequence_plan=plan, num_tokens=length, metadata=metadata
    )


def pictures(plan, height=16, width=16):
    images = [torch.ones(3, height, width)] * len(plan)
    return BagelSample(image_tensor_list=images, text_ids_list=[], sequence_plan=plan, num_tokens=1, metadata={})


def alone(*samples, mandatory=False, **options):
    return BagelPacker([itertools.cycle(samples)], [1], [mandatory], TOKENS, **options)


@pytest.mark.parametrize("name", CASES)
def test_the_official_stream(name):
    case = packing_case(name)
    packer = packer_for(case)
    for batch in case["batches"]:
        assert_identical(next(packer), batch["expected"])
        debug = batch["debug"]
        assert [reader.pulled for reader in packer.group_iters] == debug["samples_pulled"]
        assert list(map(packer._source_id, packer.buffer)) == debug["buffer"]
        assert copy.deepcopy(random._inst).random() == debug["next_python_random"]
        assert copy.deepcopy(np.random.mtrand._rand).randn() == debug["next_numpy_randn"]
    events = Counter(case["events"])
    assert packer.counts["lost"] == events["lost_buffer_full"] + events["lost_from_buffer"]
    assert packer.counts["oversize"] == events["oversize_skip"] + events["mandatory_oversize_skip"]


@pytest.mark.parametrize("name", CASES)
def test_restored_at_every_boundary(name):
    case = packing_case(name)
    first, stops = packer_for(case), []
    for _ in case["batches"]:
        stops.append((first.state_dict(), [reader.pulled for reader in first.group_iters]))
        next(first)
    for done, (state, pulled) in enumerate(stops):
        packer = packer_for(case | {"python_seed": 1, "numpy_seed": 1}, pulled)
        packer.load_state_dict(through_a_file(state))
        for batch in case["batches"][done:]:
            assert_identical(next(packer), batch["expected"])
        assert packer.counts == first.counts


@pytest.mark.parametrize("name", CASES)
def test_splits_replace_the_masks_and_nothing_else(name):
    case = packing_case(name)
    for batch, made in zip(case["batches"], packer_for(case, dense_masks=False), strict=False):
        del batch["expected"]["nested_attention_masks"]
        assert_identical(made, batch["expected"] | {key: batch["debug"][key] for key in ("split_lens", "attn_modes")})


def test_private_generators_give_the_same_stream_and_leave_the_process_alone():
    case = packing_case("mixed") | {"python_seed": 5, "numpy_seed": 5}
    expected = list(itertools.islice(packer_for(case), 4))
    packer = packer_for(case | {"python_seed": 0, "numpy_seed": 0}, seed=5)
    state = packer.state_dict()
    before = torch.rand(1), random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    packer.load_state_dict(state)
    assert_identical(list(itertools.islice(packer, 4)), expected)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before[1:]


@pytest.mark.parametrize("seed", range(60))
def test_every_sample_is_packed_once_or_counted(seed):
    draw, drawn = random.Random(seed), {}

    def group():
        while True:
            drawn[row] = text(draw.choice([0, 3, 9, 20, 45, 70]), row := len(drawn), droppable=draw.random() < 0.5)
            yield drawn[row]

    expected, mandatory = draw.randint(5, 80), [draw.random() < 0.3 for _ in range(draw.randint(1, 3))]
    limits = {
        "expected_num_tokens": expected,
        "max_num_tokens": expected + draw.randint(0, 20),
        "max_num_tokens_per_sample": draw.randint(12, 80),
        "prefer_buffer_before": draw.randint(0, 120),
        "max_buffer_size": draw.randint(0, 5),
    }
    groups, weights, packed = [group() for _ in mandatory], [draw.uniform(0.1, 1) for _ in mandatory], []
    state = None
    for _ in range(30):  # a new packer for each batch, from the last one's state as JSON
        packer = BagelPacker(
            groups, weights, mandatory, TOKENS, dense_masks=False, keep_overflow=True, seed=1, **limits
        )
        if state:
            packer.load_state_dict(json.loads(state))
        batch, state = next(packer), json.dumps(packer.state_dict())
        packed += [source["source"] for source in batch["source_ids"]]
        assert batch["sequence_length"] > 0
        assert any(mandatory) or batch["sequence_length"] <= limits["max_num_tokens"]
        assert len(packer.buffer) <= limits["max_buffer_size"]

    waiting = [sample.metadata["source"] for sample in [*packer.buffer, packer.carried] if sample]
    assert len({*packed, *waiting}) == len(packed) + len(waiting)
    skipped = [sample for row, sample in drawn.items() if row not in {*packed, *waiting}]
    assert packer.counts == {"drawn": len(drawn), "packed": len(packed), "oversize": len(skipped), "lost": 0}
    assert all(cost(s) >= limits["max_num_tokens_per_sample"] or cost(s) > limits["max_num_tokens"] for s in skipped)


@pytest.mark.parametrize("mandatory", [False, True])
@pytest.mark.parametrize("sample", [text(50), text(3, droppable=True)])
def test_a_batch_that_can_never_fill_is_an_error(sample, mandatory):
    with pytest.raises(PackingError, match="in a row added nothing"):
        next(alone(sample, mandatory=mandatory, max_num_tokens_per_sample=20, text_cond_dropout_prob=1.0))


FIRST, LAST = {"split_end": False, "frame_delta": 1}, {"split_start": False}


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (pictures([entry("vae_image")], width=33 * 16), "max_latent_size=32 covers only 512"),
        (pictures([entry("vit_image")], height=71 * 14, width=14), "max_num_patch_per_side=70"),
        (pictures([entry("vit_image")]), "does not divide"),
        (pictures([entry("vae_image", droppable=True) | FIRST, entry("vae_image") | LAST]), "first or last frame"),
        (pictures([entry("vae_image") | FIRST, entry("vae_image", droppable=True) | LAST]), "first or last frame"),
        (pictures([entry("vae_image") | FIRST]), "ends inside a split"),
        (pictures([entry("vae_image") | LAST]), "breaks a split at entry 0"),
        (pictures([entry("text")]), "plans 1 texts and 0 images"),
        (pictures([entry("audio")]), "the type 'audio'"),
        (pictures([entry("vae_image") | {"special_token_loss": 1}]), "no special_token_label"),
    ],
)
def test_a_sample_that_would_corrupt_the_batch_is_refused(sample, message):
    with pytest.raises(PackingError, match=message):
        next(alone(sample))


@pytest.mark.parametrize(("weights", "mandatory"), [([1, 1], [True]), ([0], [True]), ([1], [])])
def test_groups_must_agree(weights, mandatory):
    with pytest.raises(ValueError, match="group_weights"):
        BagelPacker([iter(())], weights, mandatory, TOKENS)


def test_an_exhausted_group_leaves_a_batch_that_can_be_saved_and_continued():
    packer = BagelPacker([iter([text(3, 0)])], [1], [False], TOKENS, expected_num_tokens=10)
    with pytest.raises(StopIteration):
        next(packer)
    again = alone(text(3, 1), expected_num_tokens=10)
    again.load_state_dict(through_a_file(packer.state_dict()))
    assert [source["source"] for source in next(again)["source_ids"]] == [0, 1]


def test_the_private_steps_make_a_batch():
    status = BagelPacker._new_status()
    alone(text(1))._pack_sequence(text(2, loss=True), status)
    batch = BagelPacker._to_tensor(status)
    assert (batch["packed_text_ids"].tolist(), batch["packed_label_ids"].tolist()) == ([1, 9, 9, 2], [9, 9, 2])
    assert torch.equal(batch["nested_attention_masks"][0], packing._attention_mask([4], ["causal"]))
    assert packing._position_ids(4, 6, 2, 5).tolist() == [0, 1, 2, 5, 6, 7]
    assert packing._patchify(torch.arange(24).view(3, 2, 4), 2)[1, :6].tolist() == [2, 10, 18, 3, 11, 19]


def test_saved_samples_are_copies_without_energons_fields(tmp_path):
    sample = pictures([entry("vae_image")])
    sample.__sources__, sample.metadata = (tmp_path,), {"source": {"row": np.int64(3)}, "file": tmp_path}
    saved = packing._serialize_buffered_sample(sample)
    sample.image_tensor_list[0].zero_()
    restored = packing._restore_buffered_sample(through_a_file(saved))
    assert (restored.metadata, restored.__sources__) == ({"source": {"row": 3}}, None)
    assert restored.image_tensor_list[0].all()
    with pytest.raises(TypeError, match="Path"):
        packing._checkpoint_safe_value({"source": [tmp_path]})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(format=2), "format 2"),
        (lambda state: state.pop("buffer"), "buffer"),
        (lambda state: state["status"].update(fill=3), "does not add up"),
        (lambda state: state["buffer"].append("text"), "buffered sample"),
        (lambda state: state["buffer"][0].update(num_tokens="3"), "num_tokens"),
        (lambda state: state["buffer"][0]["text_ids_list"].append([1]), "plans"),
        (lambda state: state.update(torch_rng=torch.zeros(3)), "generator"),
        (lambda state: state.update(numpy_rng=None), "generator"),
        (lambda state: state.pop("torch_rng"), "seed"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, message):
    case = packing_case("overflow")
    packer = packer_for(case)
    next(packer)
    state = packer.state_dict()
    next(packer)
    damage(state)
    with pytest.raises(PackerStateError, match=message):
        packer.load_state_dict(state)
    assert_identical(next(packer), case["batches"][2]["expected"])
