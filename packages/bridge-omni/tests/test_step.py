from types import SimpleNamespace
from unittest import TestCase

import pytest
import torch

from bridge.errors import NonFiniteError
from bridge.models.nemotron_omni.batches import GenericVisualInputs
from bridge.models.nemotron_omni.config import OmniConfig
from bridge.models.nemotron_omni.geometry import pixel_shuffle
from bridge.training import nemotron_omni_step as step

ORDER = (
    "pixel_values num_patches tokens labels loss_mask attention_mask position_ids cu_seqlens cu_seqlens_unpadded "
    "cu_seqlens_argmin cu_seqlens_unpadded_argmin max_seqlen sound_clips sound_length imgs_sizes num_frames "
    "vision_packed_seq_params num_image_tiles"
)
BY_STAGE = {"tokens", "position_ids", "labels", "loss_mask", "attention_mask", "unknown"}


def full_batch():
    batch = {name: torch.full((1, 3), number) for number, name in enumerate([*ORDER.split(), "unknown"])}
    del batch["vision_packed_seq_params"]
    return batch | {
        "imgs_sizes": torch.tensor([[32, 64]]),
        "cu_seqlens": torch.tensor([[0, 2, 3, -1]]),
        "cu_seqlens_unpadded": torch.tensor([[0, 1, 2, -1, -1]]),
        "cu_seqlens_argmin": torch.tensor([[3]]),
        "cu_seqlens_unpadded_argmin": torch.tensor([[3]]),
        "max_seqlen": torch.tensor([[2]]),
    }


def stage(number=0, stages=1):
    return SimpleNamespace(pp=SimpleNamespace(rank=lambda: number, size=lambda: stages))


def take_step(batch, output=None, state=None):
    calls = []

    def model(**arguments):
        calls.append(arguments)
        return output

    model.pg_collection = stage()
    return *step.forward_step(state or SimpleNamespace(cfg=OmniConfig()), iter([batch]), model), calls[0]


@pytest.mark.parametrize(
    ("first", "last", "skip", "kept"),
    [
        (True, False, True, {"tokens", "position_ids"}),
        (False, True, True, {"tokens", "labels", "loss_mask"}),
        (False, False, False, {"attention_mask"}),
    ],
)
def test_each_stage_keeps_its_keys(first, last, skip, kept):
    batches = iter([full_batch(), "the next"])
    batch = step.get_batch_from_iterator(batches, skip, is_first_pp_stage=first, is_last_pp_stage=last)
    assert batch.keys() == full_batch().keys()
    assert {key for key, value in batch.items() if value is None} == BY_STAGE - kept
    assert next(batches) == "the next"


def test_the_18_items_are_in_order():
    cfg, batch = SimpleNamespace(dataset=SimpleNamespace(skip_getting_attention_mask_from_dataset=False)), full_batch()
    items = dict(zip(ORDER.split(), step.get_batch(iter([batch]), cfg, pg_collection=stage()), strict=True))
    assert items.pop("vision_packed_seq_params").cu_seqlens_q.tolist() == [0, 8]
    assert all(torch.equal(value, batch[name]) for name, value in items.items())
    with pytest.raises(AssertionError, match="neither tokens nor input_ids"):
        step.get_batch(iter([{"labels": torch.ones(1, 2)}]), cfg, pg_collection=stage())


def test_a_middle_stage_learns_only_where_rows_end():
    batches = iter([{"input_ids": torch.ones(2, 3), "labels": torch.ones(2, 3)}])
    assert step.get_batch(batches, SimpleNamespace(), pg_collection=stage(1, 3)) == (None,) * 18
    items = step.get_batch(batches, OmniConfig(), pg_collection=stage(1, 3))
    assert {n: item.tolist() for n, item in enumerate(items) if item is not None} == {7: [0, 3, 6]}


def test_raw_pixels_win_over_the_container_which_is_not_changed():
    raw, held = torch.zeros(1, 4, 768), GenericVisualInputs(torch.ones(1, 4, 768))
    assert step._resolve_images({"pixel_values": raw, "visual_inputs": held}) is raw
    assert step._resolve_images({"pixel_values": None, "visual_inputs": held}) is held.pixel_values
    assert step._resolve_images({"visual_inputs": GenericVisualInputs(pixel_values_videos=raw)}) is None
    moved = step.get_batch_from_iterator([{"visual_inputs": held}], is_first_pp_stage=True, is_last_pp_stage=True)
    assert moved["visual_inputs"] is not held
    assert torch.equal(moved["visual_inputs"].pixel_values, held.pixel_values)


def test_visual_inputs_as_arguments():
    inputs = GenericVisualInputs(
        torch.ones(2, 3, 3, 4, 4), image_grid_thw=torch.ones(2, 3, 3), image_sizes=torch.ones(2, 3, 2)
    )
    assert inputs.as_model_kwargs().keys() == {"pixel_values", "image_grid_thw", "image_sizes"}
    assert [tuple(t.shape) for t in inputs.normalized_for_model().values()] == [(6, 3, 4, 4), (6, 3), (2, 3, 2)]


def test_vision_boundaries():
    packing = step._build_vision_packed_seq_params(torch.tensor([[512, 512], [224, 448], [100, 40]]))
    assert packing.cu_seqlens_q.tolist() == packing.cu_seqlens_kv.tolist() == [0, 1024, 1416, 1428]
    assert (packing.qkv_format, packing.max_seqlen_q.tolist(), packing.cu_seqlens_q_padded) == ("thd", 1024, None)
    assert packing.cu_seqlens_q.dtype == packing.max_seqlen_kv.dtype == torch.int32
    assert step._build_vision_packed_seq_params(None) is step._build_vision_packed_seq_params(torch.empty(0, 2)) is None


def test_pixel_shuffle_joins_squares():
    assert pixel_shuffle(torch.arange(8)[:, None], (2, 4), 2).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_the_model_gets_only_what_is_there():
    always = {"images", "input_ids", "position_ids", "attention_mask", "labels", "loss_mask"}
    *_, given = take_step({"tokens": None, "input_ids": torch.ones(1, 3)})
    assert given.keys() == always
    assert given["images"].shape == (0, 0, 0)

    *_, given = take_step(full_batch() | {"sound_clips": torch.ones(1, 8, 128)})
    assert given.keys() == {*always, *ORDER.split()[12:], "packed_seq_params"}
    assert given["sound_clips"].dtype == torch.float32
    packing = given["packed_seq_params"]
    assert (packing.cu_seqlens_q.tolist(), packing.cu_seqlens_q_padded.tolist()) == ([0, 1, 2], [0, 2, 3])


@pytest.mark.parametrize(
    ("losses", "mask", "expected"),
    [([1, 2, 3], [1, 0, 1], [4, 2]), ([1, 2], [0, 0], [0, 0]), ([1, torch.nan], [1, 0], [1, 1]), ([4], [0.5], [2, 1])],
)
@pytest.mark.parametrize("from_model", [False, True])
def test_the_loss_is_a_sum_and_a_count(losses, mask, expected, from_model):
    losses, mask = torch.tensor([losses], dtype=torch.bfloat16, requires_grad=True), torch.tensor([mask])
    batch = {"tokens": mask, "loss_mask": torch.ones_like(mask) if from_model else mask}
    output, loss_function, _ = take_step(batch, (losses, mask) if from_model else losses)
    total, count, report = loss_function(output)
    assert [total.item(), count.item()] == report["lm loss"].tolist() == expected
    assert (total.dtype, count.dtype, report["lm loss"].requires_grad) == (torch.float32, torch.int32, False)


def test_nan_is_fatal_and_a_spike_is_logged_when_asked():
    flags = SimpleNamespace(check_for_nan_in_loss=True, check_for_spiky_loss=True)
    state = SimpleNamespace(cfg=SimpleNamespace(rerun_state_machine=flags))
    _, loss_function, _ = take_step({"tokens": torch.ones(1), "loss_mask": torch.ones(1)}, state=state)
    with TestCase().assertLogs(step.logger, "WARNING") as logged:
        for loss in (1.0, 5.0, 60.0):
            loss_function(torch.tensor([loss]))
    assert [record.args for record in logged.records] == [(60.0, 5.0)]
    with pytest.raises(NonFiniteError):
        loss_function(torch.tensor([torch.inf]))


@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
@pytest.mark.parametrize(("real", "padded"), [([0, 2, 3], None), ([0, 1, 2], [0, 2, 3])])
def test_boundaries_under_their_newer_names_keep_rows_apart(shape, real, padded):
    batch = {"tokens": torch.ones(1, 3)}
    for side in ("q", "kv"):
        batch[f"cu_seqlens_{side}"] = torch.tensor(real).view(shape)
        batch[f"cu_seqlens_{side}_padded"] = padded and torch.tensor(padded).view(shape)
    packing = take_step(batch)[-1]["packed_seq_params"]
    assert packing.cu_seqlens_q.tolist() == real
    assert (padded and packing.cu_seqlens_q_padded.tolist()) == padded

    on_a_middle_stage = step.get_batch(iter([batch]), OmniConfig(), pg_collection=stage(1, 3))
    assert on_a_middle_stage[7].flatten().tolist() == [0, 2, 3]


@pytest.mark.parametrize("other", ["cu_seqlens", "cu_seqlens_kv", "cu_seqlens_kv_padded"])
def test_boundaries_that_disagree_are_refused(other):
    batch = {"tokens": torch.ones(1, 3), "cu_seqlens_q": torch.tensor([0, 2, 3]), other: torch.tensor([0, 1, 3])}
    with pytest.raises(ValueError, match=f"{other} "):
        take_step(batch)
