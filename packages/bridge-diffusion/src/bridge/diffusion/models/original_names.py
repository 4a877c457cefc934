"""What the models' makers call each layer. Single files and ComfyUI keep those names, and diffusers has its own.

A table goes from diffusers' names to the original ones, with `#` for a block's number. Layers that share an original
name are one fused matrix there, in the table's order.
"""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor

_BLOCK_NUMBER = re.compile(r"(?<=blocks\.)\d+")
_SHIFT_BEFORE_SCALE = "final_layer.adaLN_modulation.1"


def _in_blocks(ours: str, theirs: str, layers: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.#.{layer}": f"{theirs}.#.{original}" for layer, original in layers.items()}


def _wan_attention(ours: str, theirs: str) -> dict[str, str]:
    layers = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o", "norm_q": "norm_q", "norm_k": "norm_k"}
    layers |= {"add_k_proj": "k_img", "add_v_proj": "v_img", "norm_added_k": "norm_k_img"}
    return {f"{ours}.{layer}": f"{theirs}.{original}" for layer, original in layers.items()}


WAN = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    **_in_blocks("blocks", "blocks", _wan_attention("attn1", "self_attn") | _wan_attention("attn2", "cross_attn")),
    **_in_blocks(
        "blocks",
        "blocks",
        {"scale_shift_table": "modulation", "norm2": "norm3", "ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"},
    ),
}

_FLUX_ENDS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "norm_out.linear": _SHIFT_BEFORE_SCALE,
    "proj_out": "final_layer.linear",
}
_JOINT_ATTENTION = {
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "img_attn.qkv"),
    **dict.fromkeys(("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"), "txt_attn.qkv"),
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
}
_SINGLE_NORMS = {"attn.norm_q": "norm.query_norm", "attn.norm_k": "norm.key_norm"}


def _embedder(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.linear_1": f"{theirs}.in_layer", f"{ours}.linear_2": f"{theirs}.out_layer"}


def _flux_blocks(double: Mapping[str, str], single: Mapping[str, str]) -> dict[str, str]:
    return {
        **_in_blocks("transformer_blocks", "double_blocks", {**_JOINT_ATTENTION, **double}),
        **_in_blocks("single_transformer_blocks", "single_blocks", {**_SINGLE_NORMS, **single}),
    }


FLUX = {
    **_FLUX_ENDS,
    **_embedder("time_text_embed.timestep_embedder", "time_in"),
    **_embedder("time_text_embed.guidance_embedder", "guidance_in"),
    **_embedder("time_text_embed.text_embedder", "vector_in"),
    **_flux_blocks(
        double={
            "norm1.linear": "img_mod.lin",
            "norm1_context.linear": "txt_mod.lin",
            "ff.net.0.proj": "img_mlp.0",
            "ff.net.2": "img_mlp.2",
            "ff_context.net.0.proj": "txt_mlp.0",
            "ff_context.net.2": "txt_mlp.2",
        },
        single={
            "norm.linear": "modulation.lin",
            **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), "linear1"),
            "proj_out": "linear2",
        },
    ),
}

FLUX2 = {
    **_FLUX_ENDS,
    **_embedder("time_guidance_embed.timestep_embedder", "time_in"),
    **_embedder("time_guidance_embed.guidance_embedder", "guidance_in"),
    "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
    "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
    "single_stream_modulation.linear": "single_stream_modulation.lin",
    **_flux_blocks(
        double={
            "ff.linear_in": "img_mlp.0",
            "ff.linear_out": "img_mlp.2",
            "ff_context.linear_in": "txt_mlp.0",
            "ff_context.linear_out": "txt_mlp.2",
        },
        single={"attn.to_qkv_mlp_proj": "linear1", "attn.to_out": "linear2"},
    ),
}


def by_original_name(names: Iterable[str], table: Mapping[str, str]) -> dict[str, list[str]]:
    """Groups diffusers' tensors or layers under the original that holds them, in the order of its rows."""
    places = {pattern: place for place, pattern in enumerate(table)}
    groups: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        pattern = _BLOCK_NUMBER.sub("#", name)
        layer = pattern if pattern in table else pattern.rpartition(".")[0]
        original = table.get(layer, layer) + pattern.removeprefix(layer)
        for number in _BLOCK_NUMBER.findall(name):
            original = original.replace("#", number, 1)
        groups.setdefault(original, []).append((places.get(layer, 0), name))
    return {original: [name for _, name in sorted(members)] for original, members in groups.items()}


def reordered(original: str, rows: Tensor) -> Tensor:
    """Converts a layer's outputs between the original order and diffusers', in either direction."""
    if original.startswith(_SHIFT_BEFORE_SCALE):  # diffusers swapped the halves of FLUX's last modulation
        return rows.roll(len(rows) // 2, dims=0)
    return rows
