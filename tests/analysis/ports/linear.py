"""The linears, and MTP's projection."""

import numpy as np

from tests.analysis.ports import rows


def linear(m, x, weight):
    return m.to_activation(m.matmul(x if m.errs("the input is not rounded") else m.quantize(x, m.input_format), weight))


def grouped_linear(m, x, weight):
    groups = x.shape[1]
    if m.errs("the grouped input is rounded"):
        x = m.quantize(x, "fp8")
    runs = (
        [weight[group::groups] for group in range(groups)] if m.errs("groups take turns") else np.split(weight, groups)
    )
    return m.to_activation(np.concatenate([m.matmul(x[:, group], run) for group, run in enumerate(runs)], axis=1))


def mtp_projection(m, streams, embeddings, enorm, e_proj, hnorm, h_proj):
    if m.errs("the two norms are swapped"):
        enorm, hnorm = hnorm, enorm
    if m.errs("one norm over all streams"):
        normed = rows.norm(m, streams.reshape(len(streams), -1), np.tile(hnorm, streams.shape[1])).reshape(
            streams.shape
        )
    else:
        normed = rows.norm(m, streams, hnorm)
    from_token = linear(m.fused(), rows.norm(m, embeddings, enorm), e_proj)[:, None]
    if m.errs("the token joins the first stream alone"):
        from_token = from_token * (np.arange(streams.shape[1]) == 0)[:, None]
    return m.to_activation(from_token + linear(m.fused(), normed, h_proj))
