"""The hyper-connections."""

import numpy as np

from tests.analysis.ports import rows


def sinkhorn(m, logits, eps):
    comb = m.softmax(logits, 2) + eps
    rounds = 5 if m.errs("five rounds of Sinkhorn") else m.config.hc_sinkhorn_iters - m.errs("one round too few")
    axes = [1] + [2, 1] * (rounds - 1)
    for axis in [*axes, 2] if m.errs("Sinkhorn ends on the rows") else axes:
        comb = comb / (m.sum(comb, axis, keepdims=True) + eps)
    return comb


def hyper(m, streams, y, mix, gain, fn, base, scale):
    tokens, n, _ = streams.shape
    comb = mix[:, 2 * n :].reshape(tokens, n, n)
    if m.errs("comb is transposed"):
        comb = comb.swapaxes(1, 2)
    streams = m.to_activation(mix[:, n : 2 * n, None] * y[:, None] + m.sum(comb[..., None] * streams[:, :, None], 1))

    normed = rows.rms(m, streams if m.errs("a norm for each stream") else streams.reshape(tokens, -1))
    if m.errs("fn in bfloat16"):
        fn = m.to_bfloat16(fn)
    projections = m.matmul(normed.reshape(tokens, -1), fn)
    scales = np.repeat(scale, [n, n, n * n])
    logits = (projections + base) * scales if m.errs("base is scaled too") else projections * scales + base
    eps = 0 if m.errs("no hc_eps") else m.config.hc_eps
    gates = 1 / (1 + np.exp(-logits[:, : 2 * n]))
    pre = gates[:, :n] + eps
    post = gates[:, n:] * (1 if m.errs("post is not doubled") else 2)
    comb = sinkhorn(m, logits[:, 2 * n :].reshape(tokens, n, n), eps)

    read = mix[:, :n] if m.errs("the old pre reads the streams") else pre
    x = rows.norm(m, m.fused().to_activation(m.sum(read[..., None] * streams, 1)), gain)
    return streams, x, np.concatenate([pre, post, comb.reshape(tokens, -1)], axis=1)
