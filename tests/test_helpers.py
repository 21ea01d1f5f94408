import numpy as np

import dsv4_jax as dsv4
from tests.helpers import with_real_ranges, worst_error


def test_the_worst_error_is_nan_wherever_the_nan_is():
    want = [np.ones(2)] * 3
    assert worst_error([np.ones(2), np.full(2, 1.5), np.ones(2)], want) == 0.5
    assert np.isnan(worst_error([np.ones(2), np.full(2, np.nan), np.ones(2)], want))


def test_real_ranges_reach_the_released_extremes_and_leave_the_given_model_alone(exact):
    real = dsv4.named_tensors(with_real_ranges(exact))
    base, scale, bias = (
        np.asarray(real[f"layers.2.{name}"]) for name in ("hc_ffn_base", "hc_ffn_scale", "ffn.gate.bias")
    )
    np.testing.assert_allclose([base.min(), base.max(), scale.min(), scale.max()], [-43, 10, 0.02, 2.1], rtol=1e-6)
    assert 7.9 < bias.mean() < 9.1 and 0.02 < bias.std() < 0.1
    assert dsv4.named_tensors(exact)["layers.2.hc_ffn_base"].min() > -5
