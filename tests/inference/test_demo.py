"""The shipped model, on files that it was not trained on."""

import math
import sysconfig
from pathlib import Path

import jax
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.config.config import bundled

HELD_OUT = [
    "zipfile/_path/__init__.py", "_py_abc.py", "xml/sax/handler.py", "asyncio/coroutines.py", "asyncio/locks.py",
    "asyncio/runners.py", "copy.py", "io.py",
]  # fmt: skip


@pytest.fixture(scope="module")
def demo():
    return dsv4.load("demo")


def test_it_is_small_and_has_every_kind_of_layer(demo):
    assert sum(file.stat().st_size for file in bundled("demo").iterdir()) < 15e6
    assert demo.config.compress_ratios == (0, 4, 128, 4, 0)
    assert demo.mtp and demo.config.head_dim == 512
    assert {choice.backend for choice in dsv4.explain(dsv4.load("demo", backend="pallas"), 2, 64, 256)} == {"pallas"}


@pytest.mark.usefixtures("optimized")
@pytest.mark.slow
def test_it_predicts_held_out_files_and_its_indexers_find_the_attention(demo, tmp_path):
    files = [Path(sysconfig.get_path("stdlib"), name) for name in HELD_OUT]
    rows = dsv4.read_dataset(files, dsv4.Tokenizer(demo), tmp_path / "rows", length=2048, validation=0).training
    evaluate = jax.jit(dsv4.evaluate)
    parts = jax.tree.map(lambda *x: np.array(x), *(evaluate(demo, *row) for row in rows.batches(1)))
    bits = parts["cross_entropy"] @ parts["targets"] / math.log(2) / sum(file.stat().st_size for file in files)
    names = "recall", "recall_recent", "recall_untrained"
    trained, recent, untrained = (np.average(parts[name], weights=parts["recall_tokens"]) for name in names)
    print(f"{bits:.3f} bits a byte; recall {trained:.3f}, most recent {recent:.3f}, untrained {untrained:.3f}")
    assert bits < 1.5
    assert trained > 1.3 * max(recent, untrained)
