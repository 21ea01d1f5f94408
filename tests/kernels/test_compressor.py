import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.ops import compressor
from dsv4_jax.ops.rope import Rotation
from dsv4_jax.quant.formats import FP8_ROWS, MXFP4
from dsv4_jax.quant.rows import Store
from tests.helpers import error
from tests.kernels.harness import assert_compiles_cleanly, interpret, twice


def on_kernel(x, cached, backend="pallas", rounds=True):
    for_indexer = len(x.weight) == 128
    style = compressor.RowOptions(for_indexer, (MXFP4 if for_indexer else FP8_ROWS) if rounds else None, 1e-6)
    return compressor.compress(x, cached, style, backend)


def case(groups, ratio, d, cached):
    """Members from the run and the ring, absent ones, a spare group, and NaN in rows that are no member."""
    rng, overlap, tokens = np.random.default_rng(groups), 1 + (ratio == 4), 50

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    members = rng.integers(1, tokens + 20 * cached, (groups, overlap * ratio), np.int32)
    members[members == tokens] = 1
    members[0, : ratio // 2], members[1:2] = -1, -1
    values, gates, ring = (normal(tokens, overlap * d * n).at[0].set(jnp.nan) for n in (1, 1, 2))
    angles, weight = normal(groups, 32), normal(d).astype(jnp.bfloat16)
    rotation = Rotation(jnp.cos(angles), jnp.sin(angles))
    x = compressor.Inputs(values, gates, jnp.asarray(members), normal(ratio, overlap * d), weight, rotation)
    if not cached:
        return x, None
    pages = Store.of(normal(groups + 3, d).astype(jnp.bfloat16), *((MXFP4,) if d == 128 else (FP8_ROWS, 64)))
    slots = jnp.asarray(rng.permutation(groups + 3)[:groups], jnp.int32).at[1:2].set(-1)
    return x, compressor.Cached(Store.of(ring), pages, slots)


def check(got, args):
    got, want = (x.take(jnp.arange(len(x))) if args[1] else x for x in (got, on_kernel(*args, "xla")))
    # A sum in another order can move a value to the neighbouring code. The oracle asks that 90% be equal.
    assert (got == want).mean() >= 0.99
    assert error(got, want) <= 2e-2


KINDS = [(4, 512, True), (4, 128, True), (128, 512, False), (4, 128, False)]


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.kernel
def test_interpreted(kind):
    args = case(3 if kind[0] == 4 else 1, *kind)
    check(interpret(on_kernel, *args), args)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", KINDS)
def test_compiles(capfd, kind):
    assert_compiles_cleanly(capfd, on_kernel, *case(9, *kind))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*KINDS, (128, 512, True)])
def test_on_gpu(kind):
    args = case(333, *kind)
    check(twice(on_kernel, *args), args)


@pytest.mark.gpu
def test_pages_past_two_gigabytes():
    (x, cached), ahead = case(5, 4, 512, True), 5_000_000
    pages = jax.tree.map(functools.partial(jnp.pad, pad_width=((ahead, 0), (0, 0))), cached.pages)
    far = cached._replace(pages=pages, slots=jnp.where(cached.slots < 0, -1, cached.slots + ahead))
    check(jax.tree.map(lambda part: part[ahead:], jax.jit(on_kernel)(x, far)), (x, cached))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[1:3])
def test_without_rounding(kind):
    x, cached = case(33, *kind)
    cached = cached and cached._replace(pages=Store.of(cached.pages.take(jnp.arange(36))))
    got, want = twice(functools.partial(on_kernel, rounds=False), x, cached), on_kernel(x, cached, "xla", False)
    assert error(*jax.tree.leaves((got, want))) <= 2e-3  # Few values round to the other bfloat16.


def window_rows(rows, weight, rotation, into, backend="pallas"):
    style = compressor.RowOptions(False, FP8_ROWS, 1e-6)
    store = compressor.norm_rope_quantize(compressor.RawKV(rows, weight, rotation), into, style, backend)
    return store.take(jnp.arange(len(store)))


@pytest.mark.parametrize(
    ("run", "tokens"),
    [pytest.param(interpret, 3, marks=pytest.mark.kernel), pytest.param(twice, 49, marks=pytest.mark.gpu)],
)
def test_window_rows_are_finished_into_their_ring(run, tokens):
    x, cached = case(tokens, 4, 512, True)
    args = x.values[1 : tokens + 1, :512].astype(jnp.bfloat16), x.weight, x.rotation, compressor.CacheWrite(*cached[1:])
    got, want = run(window_rows, *args), window_rows(*args, "xla")
    assert (got == want).mean() >= 0.99 and error(got, want) <= 2e-2
