"""The indexer's scores and picks."""

import numpy as np

from tests.analysis.ports import places


def scores_of(m, q, weights, keys):
    """One token's."""
    m = m.fused()
    logits = m.matmul(keys, q)
    if m.errs("the weights lose their sign"):
        weights = abs(weights)
    if m.errs("ReLU after the weights"):
        return m.to_activation(m.sum(np.maximum(logits * weights, 0), 1))
    return m.to_activation(m.sum((logits if m.errs("no ReLU") else np.maximum(logits, 0)) * weights, 1))


def index_scores(m, q, weights, keys, visible):
    scores = np.full((len(q), len(keys)), 0.0 if m.errs("unseen keys score 0") else -np.inf)
    for token, count in enumerate(visible + m.errs("one key of the future")):
        scores[token, :count] = scores_of(m, q[token], weights[token], keys[:count])
    return scores


def best(m, scores, k):
    """One token's picks, best first."""
    if m.errs("scores are ranked by their bits"):
        scores = np.where(scores > -np.inf, scores.astype(np.float32).view(np.int32), -np.inf)
    if m.errs("the last of equal scores wins"):
        order = len(scores) - 1 - np.argsort(-scores[::-1], kind="stable")
    else:
        order = np.argsort(-scores, kind="stable")
    picks = order[: k - m.errs("one pick too few")]
    picks = picks[scores[picks] > -np.inf]
    if m.errs("only scores above the next best are picked") and len(scores) > k:
        picks = picks[scores[picks] > scores[order[k]]]
    return np.pad(picks, (0, k - len(picks)), constant_values=0 if m.errs("picks are padded with 0") else -1)


def indexer(m, **inputs):
    k = min(m.config.index_topk, len(inputs["keys"]))
    return np.stack([best(m, scores, k) for scores in index_scores(m, **inputs)])


def paged_indexer(m, q, weights, context_lens, query_lens, page_table, pages):
    k = min(m.config.index_topk, page_table.shape[1] * pages.shape[1])
    picks = np.full((len(q), k), -1)
    for request, tokens, positions in places.requests_of(m, context_lens, query_lens):
        keys = pages[places.in_pages(m, page_table[request], np.arange((positions[-1] + 1) // 4), 4)]
        if m.errs("only the first 4,096 keys are scored"):
            keys = keys[:4096]
        for token, position in enumerate(positions, tokens.start):
            if m.errs("a chunk's tokens see all its groups"):
                position = positions[-1]
            visible = (position + (not m.errs("a token does not see the group that it ends"))) // 4
            picks[token] = best(m, scores_of(m, q[token], weights[token], keys[:visible]), k)
    return picks
