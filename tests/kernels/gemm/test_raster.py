import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gemm.raster import Raster

MIB = 2**20


def places(down, across, bytes_of_tokens):
    return np.stack(Raster.of(down, across, bytes_of_tokens).place(jnp.arange(down * across)), axis=1).tolist()


@pytest.mark.parametrize(
    ("down", "bytes_of_tokens"), [(1, MIB), (32, 2 * MIB), (37, 2 * MIB), (30, MIB), (4, 99 * MIB)]
)
def test_every_tile_comes_once(down, bytes_of_tokens):
    assert sorted(map(tuple, places(down, 5, bytes_of_tokens))) == list(itertools.product(range(down), range(5)))


def test_a_band_is_finished_before_the_next_begins():
    first_band = [[0, 0], [1, 0], [0, 1], [1, 1]]
    assert places(4, 2, 8 * MIB) == first_band + [[down + 2, across] for down, across in first_band]


def test_the_weights_go_by_once_where_the_tokens_do_not_divide_into_bands():
    assert places(17, 2, MIB) == [[down, across] for across in range(2) for down in range(17)]
