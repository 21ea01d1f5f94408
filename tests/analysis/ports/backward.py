"""The gradients of attention and of an expert, worked out by hand. Each takes the cotangents as `d_` and a name."""

import numpy as np

from tests.analysis.ports.linear import linear


def attention(m, q, rows, indices, sink, d_out, d_lse):
    d_q, d_rows, d_sink = np.zeros_like(q), np.zeros_like(rows), np.zeros_like(sink)
    scale = q.shape[2] ** -0.5
    for token, index in enumerate(indices):
        index = index[index >= 0]
        kv = rows[index]
        logits = np.concatenate([m.matmul(q[token], kv) * scale, sink[:, None]], axis=1)
        p = m.softmax(logits, 1)
        d_p = np.pad(m.matmul(d_out[token], kv), ((0, 0), (0, 1)))
        if m.errs("bfloat16 in exact numerics"):
            d_p = m.to_bfloat16(d_p)
        through_lse = 0 if m.errs("lse has no gradient") else d_lse[token][:, None]
        d_logits = p * (d_p - m.sum(p * d_p, 1, keepdims=True) + through_lse)
        d_sink += 0 if m.errs("the sink has no gradient") else d_logits[:, -1]
        d_scores = m.fused().to_activation(d_logits[:, :-1] * scale)
        d_q[token] = d_scores @ kv
        as_key = 0 if m.errs("a row is only a value") else d_scores.T @ q[token]
        earlier = 0 if m.errs("a row keeps its last token's gradient") else d_rows[index]
        d_rows[index] = earlier + as_key + m.fused().to_activation(p[:, :-1]).T @ d_out[token]
    return dict(q=d_q, rows=d_rows, sink=d_sink)


def shared_expert(m, x, w1, w3, w2, d_y):
    limit = m.config.swiglu_limit

    def slope_below(value):
        return 1 if m.errs("the clamps pass every gradient") else value <= limit  # As in torch.

    gate, up = linear(m, x, w1), linear(m, x, w3)
    clamped = np.minimum(gate, limit)
    sigmoid = 1 / (1 + np.exp(-clamped))
    d_silu = sigmoid if m.errs("SiLU's slope is the sigmoid") else sigmoid * (1 + clamped * (1 - sigmoid))
    rounded = m.fused().to_activation
    d_hidden = rounded(m.matmul(d_y, w2.T))
    d_gate = rounded(d_hidden * np.clip(up, -limit, limit) * d_silu * slope_below(gate))
    d_up = rounded(d_hidden * clamped * sigmoid * slope_below(abs(up)))
    return dict(x=m.matmul(d_gate, w1.T) + m.matmul(d_up, w3.T))
