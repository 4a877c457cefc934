import dataclasses

import numpy as np
import pytest
import torch
from megatron.energon import Sample

from bridge.diffusion.data.common.diffusion_sample import DiffusionSample
from bridge.diffusion.data.examples import Caption, Clip, NoisedExample
from bridge.diffusion.data.packing import as_sample, pack_samples, padding_multiple
from bridge.diffusion.models.pack import ClipPack, packed_seq_params
from bridge.diffusion.models.wan import Wan

FIELDS = """video context_embeddings context_mask image_size loss_mask fps num_frames padding_mask seq_len_q
seq_len_q_padded seq_len_kv seq_len_kv_padded pos_ids latent_shape video_metadata"""


def sample(**lengths):
    lengths = {name: torch.tensor(value, dtype=torch.int32).reshape(-1) for name, value in lengths.items()}
    return DiffusionSample(torch.zeros(2), torch.zeros(2), __key__="key", __restore_key__=(), **lengths)


a, b = sample(seq_len_q=10, seq_len_q_padded=12, seq_len_kv=512), sample(seq_len_q=7)


def test_it_is_an_energon_sample_with_the_published_fields():
    assert isinstance(a, Sample)
    assert [field.name for field in dataclasses.fields(a) if not field.kw_only] == FIELDS.split()
    assert list(a.to_dict()) == FIELDS.replace("image_size loss_mask", "loss_mask image_size").split()
    assert a.to_dict()["video"] is a.video
    assert DiffusionSample.derive_from(a, video=b.video, context_embeddings=b.video).__key__ == "key"
    with pytest.raises(TypeError):
        DiffusionSample(a.video, t5_text_embeddings=a.video, __key__="", __restore_key__=())


def test_samples_add_and_sort_by_their_padded_length():
    assert (a + b, sum([a, b]), a + 3, 3 + a) == (19, 19, 15, 15)
    assert type(a + b) is int
    assert (b < a, a > b, 13 > a, a < 12) == (True, True, True, False)  # noqa: SIM300
    assert [s + 0 for s in sorted([a, b])] == [7, 12]


@pytest.mark.parametrize(
    ("operation", "error"),
    [
        (lambda: a > 3, TypeError),
        (lambda: a <= b, TypeError),
        (lambda: hash(a), TypeError),
        (lambda: a + 1.0, NotImplementedError),
        (lambda: a < "3", NotImplementedError),
        (lambda: a + torch.tensor(1), NotImplementedError),
        (lambda: a < np.int64(1), NotImplementedError),
        (lambda: sample() + 1, AttributeError),
        (lambda: sample(seq_len_q=[1, 2]) + 1, RuntimeError),
        (lambda: a == b, RuntimeError),
    ],
)
def test_other_operations_fail_as_published(operation, error):
    with pytest.raises(error):
        operation()


@pytest.fixture(scope="module")
def packed():
    family = Wan({"num_layers": 1, "num_attention_heads": 1})
    clips = [Clip(torch.randn(16, 1, 2, 2 * n), Caption(torch.ones(n, 4)), {"n": n}, str(n)) for n in (10, 7)]
    examples = [NoisedExample(clip, torch.tensor(997.0), clip.latents) for clip in clips]
    return pack_samples([as_sample(example, family, 512, padding_multiple(1, 2)) for example in examples])


def test_a_pack_has_query_and_key_boundaries_with_context_padding(packed):
    names = ("cu_seqlens_q", "cu_seqlens_q_padded", "cu_seqlens_kv", "cu_seqlens_kv_padded")
    found = {kind: [getattr(p, name).tolist() for name in names] for kind, p in packed_seq_params(packed).items()}
    assert found == {
        "self_attention": [[0, 10, 17], [0, 12, 20], [0, 10, 17], [0, 12, 20]],
        "cross_attention": [[0, 10, 17], [0, 12, 20], [0, 512, 1024], [0, 512, 1024]],
    }
    assert (packed.__key__, packed.video_metadata) == ("10,7", [{"n": 10}, {"n": 7}])
    assert packed.latent_shape.tolist() == [[1, 1, 10], [1, 1, 7]]
    assert packed.loss_mask.tolist() == [True] * 10 + [False] * 2 + [True] * 7 + [False]


def test_a_context_rank_holds_its_clips_captions_with_the_padding_once(packed):
    first, second = (ClipPack.of(packed, 0.0, rank, 2) for rank in range(2))
    assert first.text_repeats.tolist() == [1] * 10 + [502]
    assert second.text_repeats.tolist() == [1] * 10 + [502] + [1] * 7 + [505]
    assert (first.loss_count, second.loss_count, second.queries.lengths) == (10, 7, (2, 8))
    assert first.timesteps.tolist() == [997, 997]
