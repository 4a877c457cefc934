import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bridge.errors import NonFiniteError
from bridge.training.checkpoint.folder import RunFolder
from harness.faults import NanInBackward, with_nan
from harness.inspection import ROLES, STATS, features, flattened, inspected, read_statistics
from harness.runs import assert_same_run, chatml_batches, column, load_plainly

pytest.importorskip("bridge.inspect")

SMALL_PACKS = {"train.micro_batch_tokens": 160}
EXTRAS = {"weight": ["update_ratio"], "output": ["expert_load"]}
# The smallest magnitude of a tensor is mostly rounding error, so it cannot be compared between layouts.
STABLE = [name for name in STATS if name != "dynamic_range"]
EVERYTHING = features(tensors_struct=[{"tensor": role, "stats": STABLE + EXTRAS.get(role, [])} for role in ROLES])


def directly(tensors):
    x = torch.cat([tensor.detach().flatten() for tensor in tensors]).double()
    values = x.min(), x.max(), x.mean(), x.std(), x.abs().sum(), x.norm(), x.abs().max(), 100 * (x == 0).double().mean()
    return dict(zip(STABLE, [*map(float, values), 0.0], strict=True))


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "changes"),
    [
        ("llama", "decoder.layers.4.mlp.linear_fc2", "model.layers.1.mlp.down_proj", {}),
        ("llama", "decoder.layers.3.input_layernorm", "model.layers.1.input_layernorm", {"model.recompute": True}),
        ("gpt2", "model.transformer.h.1.mlp.c_fc", "transformer.h.1.mlp.c_fc", {"model.recompute": True}),
    ],
)
def test_statistics_equal_those_of_the_tensors_in_transformers(configure, run, name, ours, theirs, changes):
    steps = {"train.steps": 1, "optimizer.clip": 0.01, "data.validation_share": 0}
    config = configure(SMALL_PACKS | inspected(EVERYTHING) | steps | changes, name)
    (step,) = run(config)

    model, seen = load_plainly(config.model.source), {role: [] for role in ROLES}
    module = model.get_submodule(theirs)
    module.register_forward_hook(lambda _, x, y: (seen["activation"].append(x[0]), seen["output"].append(y))[0])
    module.register_full_backward_hook(
        lambda _, dx, dy: (seen["dgrad"].append(dx[0]), seen["gradient"].append(dy[0]))[0]
    )
    for row in next(chatml_batches(config)):
        (model(**row, use_cache=False).loss * (row["labels"] >= 0).sum()).backward()
    before = module.weight.detach().clone()
    seen |= {"weight": [before], "wgrad": [module.weight.grad / step["label_tokens"]]}

    logged = read_statistics(config.output)[1][f"model.module.{ours}"]
    ratio = logged["weight"].pop("update_ratio")
    for role, tensors in seen.items():
        assert logged[role] == pytest.approx(directly(tensors), rel=1e-4, abs=1e-7), role
    for parameter in model.parameters():
        parameter.grad /= step["label_tokens"]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    torch.optim.AdamW(model.parameters(), config.optimizer.lr, weight_decay=0).step()
    assert ratio == pytest.approx(((module.weight - before).norm() / before.norm()).item(), rel=1e-3)


@pytest.fixture(scope="module")
def statistics(configure, run):
    @functools.cache
    def of(model, ranks=1, **parallel):
        config = configure(SMALL_PACKS | inspected(EVERYTHING) | {"parallel": parallel, "train.steps": 1}, model)
        run(config, ranks)
        return flattened(read_statistics(config.output)[1])

    return of


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        *(("qwen3", parallel) for parallel in [{}, {"tensor": 2}, {"pipeline": 2}, {"context": 2}, {"overlap": True}]),
        ("nemotron_h", {"tensor": 2}),
        ("mixtral", {"expert": 2}),
        ("qwen3_moe", {"shard": True}),
        ("phi", {}),
        ("gemma3_text", {}),
    ],
    ids=str,
)
def test_statistics_do_not_depend_on_the_layout(statistics, model, parallel):
    sharded, single = statistics(model, 2, **parallel), statistics(model)
    assert sharded.keys() == single.keys()
    for name, value in single.items():
        # Routed experts also see the padding that tensor parallelism needs.
        is_padded = "tensor" in parallel and ".experts." in name and "_weight_" not in name
        if "zeros%" in name and "_weight_" not in name:  # a sum that cancels in one order may not in another
            assert is_padded or sharded[name] == pytest.approx(value, abs=0.5), name
        elif not is_padded:
            assert sharded[name] == pytest.approx(value, rel=1e-3, abs=1e-6), name


def test_expert_load_is_the_share_of_choices(configure, statistics):
    config = configure(model="mixtral")
    model = load_plainly(config.model.source)
    logits = [
        model(row["input_ids"], output_router_logits=True).router_logits[1] for row in next(chatml_batches(config))
    ]
    counts = torch.cat(logits).topk(2).indices.flatten().bincount(minlength=4)
    load = statistics("mixtral")["model.module.decoder.layers.4.mlp.router_output_expert_load"]
    assert load == pytest.approx((counts / counts.sum()).tolist())


@pytest.mark.parametrize(
    ("model", "recipe", "changes"),
    [
        ("qwen3_moe", "sft-tiny", {"model.recompute": True}),
        ("nemotron_h", "pretrain-tiny", {"model.precision": "bf16"}),
        ("llama", "dpo-tiny", {"lora": {"rank": 2, "dropout": 0.2}}),
        ("gemma2", "sft-tiny", {"data.validation_share": 0.05}),
    ],
)
def test_inspection_does_not_change_a_bit(configure, run, model, recipe, changes):
    plain, watched = (run(configure(changes | extra, model, recipe)) for extra in ({}, inspected(EVERYTHING)))
    assert (column(watched), column(watched, "grad_norm")) == (column(plain), column(plain, "grad_norm"))


@pytest.mark.slow
def test_nor_more_than_rounding_when_compiled(configure, run):
    compiled = {"model.compile": True, "train.micro_batch_tokens": 200}
    assert_same_run(run(configure(compiled | inspected(EVERYTHING), "qwen3")), run(configure(compiled, "qwen3")))


@pytest.mark.parametrize(
    ("ranks", "parallel", "rank"), [(1, {}, 0), (2, {}, 0), (2, {"tensor": 2}, 1), (2, {"pipeline": 2}, 1)]
)
@pytest.mark.parametrize(("weight", "module"), [("up_proj", "linear_fc1"), ("down_proj", "linear_fc2")])
def test_a_nan_in_a_weight_is_traced(configure, run, toy_model, tmp_path, ranks, parallel, rank, weight, module):
    shutil.copytree(toy_model(), tmp_path / "model")
    tensors, name = load_file(toy_model() / "model.safetensors"), f"model.layers.2.mlp.{weight}.weight"
    save_file(tensors | {name: with_nan(tensors[name])}, tmp_path / "model/model.safetensors")
    expected = rf"Step 1 .*\.layers.5.mlp.{module}, in the forward pass on rank {rank}\..*{name}\..*jsonl, line \d"
    with pytest.raises(NonFiniteError, match=expected):
        run(configure(SMALL_PACKS | {"model.source": tmp_path / "model", "parallel": parallel}), ranks)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {"model.recompute": True}),
        (2, {"parallel.overlap": True}),
        (2, {"parallel.shard": True}),
        (2, {"parallel.tensor": 2}),
        (2, {"parallel.pipeline": 2} | inspected()),
    ],
)
def test_a_nan_that_only_the_backward_pass_has_is_traced(configure, run, ranks, changes):
    config = configure(SMALL_PACKS | changes | {"checkpoint.every": 1})
    expected = rf"Step 2 has loss \d.* in decoder.layers.5.mlp.linear_fc1, in the backward pass on rank {ranks - 1}\."
    with pytest.raises(NonFiniteError, match=expected):
        run(config, ranks, [NanInBackward(layer=5, rank=ranks - 1)])
    assert RunFolder(config.output).saved_steps() == [1]
