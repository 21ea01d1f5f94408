"""Reads the tensors of a folder that transformers wrote under the names of DeepSeek's releases."""

import re
from collections.abc import Iterable, Mapping

from dsv4_jax.checkpoint.shards import Entry

# From transformers' names to the release's, applied in order. By default it writes a mixture of the two.
_RENAMES = [
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.mlp\.", ".ffn."),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.shared_experts\.gate_proj\.", ".shared_experts.w1."),
    (r"\.shared_experts\.down_proj\.", ".shared_experts.w2."),
    (r"\.shared_experts\.up_proj\.", ".shared_experts.w3."),
    (r"\.self_attn\.", ".attn."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.(q_a|q_b|kv|o_a|o_b|gate)_proj\.", r".w\1."),
    (r"\.position_bias$", ".ape"),
    # There the indexer lies inside attention's compressor, and is itself the compressor of its keys.
    (r"\.compressor\.indexer\.(?:scorer\.)?(wq_b|weights_proj)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    # When transformers maps its names back to the release's, it renames this norm along with the compressors'.
    (r"\.attn\.norm\.", ".attn.kv_norm."),
]

# transformers holds all of a layer's routed experts in two tensors. Each expert has these matrices in them, in order.
_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def are_used(names: Iterable[str]) -> bool:
    """Whether a checkpoint with these tensors has transformers' names."""
    return any(name.startswith("model.") for name in names)


def release_names(name: str, experts: int) -> list[str]:
    """The release's name for a tensor. For a stack of `experts` routed experts, that of each matrix in it, in order."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    module, _, last = name.rpartition(".")
    if module.endswith(".experts") and last in _STACKS:
        return [f"{module}.{expert}.{matrix}.weight" for expert in range(experts) for matrix in _STACKS[last]]
    return [name]


def release_header(header: Mapping[str, Entry], experts: int) -> dict[str, Entry]:
    """A shard's header under the release's names. Each matrix of a stack is one run of its bytes, and so an entry."""
    entries = {}
    for stated, entry in header.items():
        names = release_names(stated, experts)
        if stated.rpartition(".")[2] not in _STACKS:
            entries[names[0]] = entry
            continue
        matrices = len(names) // experts
        if len(entry.shape) != 3 or entry.shape[0] != experts or entry.shape[1] % matrices:
            raise ValueError(f"the tensor {stated} has shape {list(entry.shape)}, and is no stack of {experts} experts")
        shape = (entry.shape[1] // matrices, entry.shape[2])
        size = entry.size // len(names)
        for number, name in enumerate(names):
            entries[name] = entry._replace(shape=shape, offset=entry.offset + number * size, size=size)
    return entries
