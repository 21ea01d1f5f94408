"""The router and the experts."""

import numpy as np

from tests.analysis.ports.linear import linear


def routing(m, logits, bias):
    softplus = np.logaddexp(logits, 0)
    if m.errs("softplus is log(1 + exp)"):
        softplus = np.log(1 + np.exp(logits.astype(np.float32)))
    scores = 1 / (1 + np.exp(-logits)) if m.errs("V3's sigmoid") else np.sqrt(softplus)
    biased = scores if m.errs("no bias") else scores + bias
    if m.errs("the biased scores in bfloat16"):
        biased = m.to_bfloat16(biased)
    experts = []
    left = biased.copy()
    for _ in range(m.config.num_experts_per_tok):
        last_wins = m.errs("the last of equal scores wins")
        experts.append(left.shape[1] - 1 - left[:, ::-1].argmax(axis=1) if last_wins else left.argmax(axis=1))
        left[np.arange(len(left)), experts[-1]] = 0 if m.errs("a chosen expert's score becomes 0") else -np.inf
    experts = np.stack(experts[::-1], axis=1)  # The order is free.
    weights = np.take_along_axis(biased if m.errs("the weights have the bias") else scores, experts, axis=1)
    total = m.sum(scores if m.errs("the weights are shares of all experts") else weights, 1, keepdims=True)
    return experts, weights / total * (1 if m.errs("no route scale") else m.config.routed_scaling_factor)


def expert(m, x, w1, w3, w2, weight=1):
    if m.errs("w1 and w3 are swapped"):
        w1, w3 = w3, w1
    gate = linear(m, x, w1)
    up = linear(m, x, w3)
    limit = m.config.swiglu_limit or np.inf
    if not m.errs("no clamp of the gate"):
        gate = np.clip(gate, -limit if m.errs("the gate is clamped below too") else None, limit)
    if not m.errs("no clamp of up"):
        up = np.clip(up, None if m.errs("up is clamped only above") else -limit, limit)
    silu = gate / (1 + np.exp(-gate * (1.702 if m.errs("GELU in place of SiLU") else 1)))
    if m.errs("the routing weight comes after w2"):
        return weight * linear(m, m.to_activation(silu * up), w2)
    hidden = m.to_activation(weight * (silu * up))
    return m.matmul(hidden, w2) if m.errs("w2's input is not rounded") else linear(m.fused(), hidden, w2)


def moe(m, x, experts, weights, w1, w3, w2):
    if m.errs("-1 is the last expert"):
        experts = experts % len(w1)
    y = np.zeros_like(x)
    for number in range(len(w1)):
        tokens, places = np.nonzero(experts == number)
        if m.errs("an expert has room for 128 tokens"):
            tokens, places = tokens[:128], places[:128]
        y[tokens] += expert(m, x[tokens], w1[number], w3[number], w2[number], weights[tokens, places, None])
    return y
