"""Each module alone against DeepSeek's reference, at the thresholds of tests/oracle/README.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.context.attention import AttentionContext
from dsv4_jax.context.packed import sequence_metadata
from dsv4_jax.context.taps import Taps
from dsv4_jax.ops.attention import golden, norm_and_rope
from tests.helpers import arrays, error

pytestmark = pytest.mark.parametrize("mode", ["exact", "release"])


def inputs(mode):
    data, dtype = arrays(f"tiny/modules_{mode}"), jnp.float32 if mode == "exact" else jnp.bfloat16
    return jnp.asarray(data["x"][0], dtype), jnp.asarray(data["streams"][0], dtype), data["ids"][0]


def compare(mode, prefix, got):
    data = arrays(f"tiny/modules_{mode}")
    assert {f"{prefix}/{name}" for name in got} == {key for key in data if key.startswith(f"{prefix}/")}
    for name, value in got.items():
        want, value = data[f"{prefix}/{name}"][0], np.asarray(value).astype(np.float32)
        value = value if len(value) == len(want) else value[data["rows"]]
        if name == "index_topk" and mode == "release":
            np.testing.assert_array_equal((value >= 0).sum(1), (want >= 0).sum(1))
            assert np.mean([np.isin(a, b).mean() for a, b in zip(value[131:], want[131:], strict=True)]) >= 0.95
        elif name in ("index_topk", "experts"):
            np.testing.assert_array_equal(value, want)
        else:
            np.testing.assert_array_equal(np.isfinite(value), np.isfinite(want))
            picked = prefix == "layers.1.attn" and name in ("index_q", "index_scores", "o", "out")
            bound = 1e-4 if mode == "exact" else 0.15 if picked else 0.06
            assert error(value[np.isfinite(want)], want[np.isfinite(want)]) <= bound, name
        if mode == "release" and name in ("kv", "compressed", "index_q", "index_k"):
            quantized = np.s_[...] if name.startswith("index") else np.s_[..., :-64]
            assert (value[quantized] == want[quantized]).mean() >= 0.9, name


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_attention(loaded, mode, layer):
    model = loaded("tiny", mode)

    @jax.jit
    def run(attn, x):
        reads = frozenset({"latent", "queries", "attended_kv", "index_queries", "index_weights"})
        ctx = AttentionContext(sequence_metadata(model.config, len(x)), taps=Taps(reads))
        out = attn.forward(x, ctx)
        qr, kv = ctx.tapped["latent"], ctx.tapped["attended_kv"]
        q = norm_and_rope(ctx.tapped["queries"], ctx.rotation(attn.attention_spec.rope), model.config.rms_norm_eps)
        o, _ = golden(q, kv, attn.attn_sink[...])
        got = {"qr": qr, "q": q, "kv": kv[0].rows, "o": o, "out": out}
        if attn.compressor:
            got["compressed"] = attn.compressor(x)
        if indexer := attn.indexer:
            got["index_q"], got["index_weights"] = ctx.tapped["index_queries"], ctx.tapped["index_weights"]
            got["index_k"], got["index_scores"] = indexer.compressor(x), indexer.scores(x, qr)
            got["index_topk"] = indexer(x, qr)
        return got

    compare(mode, f"layers.{layer}.attn", run(model.layers[layer].attn, inputs(mode)[0]))


@pytest.mark.parametrize("layer", [0, 2])
def test_moe(loaded, mode, layer):
    @jax.jit
    def run(ffn, x, ids):
        routing = ffn.gate(x, ids)
        experts, weights = jax.lax.sort(tuple(routing), num_keys=1)
        parts = {"routed": ffn.experts(x, routing), "shared": ffn.shared_experts(x), "out": ffn(x, ids)}
        return {"experts": experts, "weights": weights, **parts}

    x, _, ids = inputs(mode)
    compare(mode, f"layers.{layer}.ffn", run(loaded("tiny", mode).layers[layer].ffn, x[:32], ids))


def test_hyper_connections_and_mtp_projection(loaded, mode):
    model, (x, streams, ids) = loaded("tiny", mode), inputs(mode)
    hc = model.layers[0].hc_attn
    collapsed, mix = hc(streams)
    expanded = hc.expand(x[:16], streams, mix)
    compare(
        mode,
        "layers.0.hc_attn",
        {"pre": mix.pre, "post": mix.post, "comb": mix.comb, "collapsed": collapsed, "expanded": expanded},
    )
    compare(mode, "hc_head", {"collapsed": model.hc_head(streams)})
    compare(mode, "mtp.0", {"projected": model.mtp[0].project(streams, model.embed.weight[...][ids[:16]])})


def test_indexer_compressor_gradient(loaded, mode):
    """Straight through the rounding, the release's gradient is the exact one but for bfloat16."""
    want, bound = arrays("tiny/indexer_vjp"), 1e-4 if mode == "exact" else 0.06
    compressor = loaded("tiny", mode).layers[1].attn.indexer.compressor

    def loss(compressor, x):
        return (compressor(x) * want["cotangent"][0]).sum()

    x = jnp.asarray(want["x"][0], compressor.spec.numerics.dtype)
    weights, d_x = jax.jit(nnx.grad(loss, argnums=(0, 1)))(compressor, x)
    assert error(d_x, want["d_x"][0]) <= bound
    for name, grad in dsv4.named_tensors(weights).items():
        assert error(grad, want[f"d_{name.removesuffix('.weight')}"]) <= bound, name
