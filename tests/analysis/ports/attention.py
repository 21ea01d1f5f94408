"""Attention."""

import numpy as np

from tests.analysis.ports import places, rows


def attend(m, q, kv, sink):
    """One token's output and log-sum-exp. In float32 it rounds unnormalized probabilities, as online softmax does."""
    scale = (q.shape[1] - 64 * m.errs("the scale leaves the rotary dims out")) ** -0.5
    logits = m.matmul(q, kv) * scale
    if m.errs("logits in bfloat16"):
        logits = m.to_bfloat16(logits)
    if m.errs("no sink"):
        sink = np.full_like(sink, -1e30)
    if m.errs("the sink is scaled"):
        sink = sink * scale
    if m.errs("the first head's sink for all"):
        sink = np.full_like(sink, sink[0])
    largest = logits.max(axis=1, initial=-1e30)
    if not m.errs("the maximum leaves the sink out"):
        largest = np.maximum(largest, sink)
    if m.errs("softmax without its maximum"):
        largest = np.zeros_like(largest)
    exp = np.exp((logits - largest[:, None]).astype(np.float32 if m.mistake else m.float))
    sink_term = np.exp((sink - largest).astype(exp.dtype))
    total = m.sum(exp, 1) + sink_term * (2 if m.errs("each split counts the sink") else 1)
    if m.errs("probabilities in FP8"):
        exp = m.quantize(exp, "fp8") if len(kv) else exp
    out = m.matmul(m.to_activation(exp) if m.float is np.float32 else exp, kv.T) / total[:, None]
    if m.errs("lse leaves the sink out"):
        total = total - sink_term
    return m.to_activation(out), (largest + np.log(total)) / (np.log(2) if m.errs("lse in base 2") else 1)


def attention(m, q, rows, indices, sink):
    results = []
    for own_q, index in zip(q, indices, strict=True):
        if m.errs("the first -1 ends the indices"):
            index = index[np.cumprod(index >= 0) > 0]
        if not m.errs("-1 is the last row"):
            index = index[index >= 0]
        results.append(attend(m, own_q, rows[index], sink))
    return tuple(map(np.stack, zip(*results, strict=True)))


def with_rope(m, q, positions, compressed, kv_of, sink):
    """`kv_of` gives the rows that a token sees. Padding has the position -1, and sees none."""
    m = m.fused()
    if not m.errs("the queries are not normed"):
        q = m.to_activation(rows.rms(m, q))
    q = rows.rotate(m, q, positions, compressed)
    results = [attend(m, q[token], kv_of(token) if p >= 0 else q[0, :0], sink) for token, p in enumerate(positions)]
    out, lse = map(np.stack, zip(*results, strict=True))
    if m.errs("the output is not rotated back"):
        return out, lse
    return rows.rotate(m, out, positions if m.errs("the output is rotated forwards") else -positions, compressed), lse


def window_length(m, position):
    return min(position + 1, m.config.sliding_window - m.errs("the window is one short"))


def paged_attention(m, q, kv, sink, context_lens, query_lens, slots, window, rope_window, ratio, **cache):
    ring = np.concatenate([window, rope_window], axis=2)
    size = ring.shape[1]
    span = m.config.sliding_window
    pages = np.concatenate([cache["pages"], cache["rope_pages"]], axis=2) if ratio else None
    all_positions = np.full(len(q), -1)
    seen = {}
    for request, tokens, positions in places.requests_of(m, context_lens, query_lens):
        own_ring = ring[places.slot_of(m, slots, request)]
        earlier = own_ring[(positions[0] + np.arange(-span, 0)) % size]
        own_ring[positions[-size:] % size] = kv[tokens][-size:]
        if m.errs("the ring is written before it is read"):
            earlier = own_ring[(positions[0] + np.arange(-span, 0)) % size]
        recent = np.concatenate([earlier, kv[tokens]])
        all_positions[tokens] = positions
        for offset, position in enumerate(positions):
            token = tokens.start + offset
            length = span if m.errs("stale rows fill a short window") else window_length(m, position)
            end = span + offset + 1
            parts = [recent[end - length - m.errs("the window is one long") * (position >= span) : end]]
            if ratio:
                groups = np.arange((position + (not m.errs("a token does not see the group that it ends"))) // ratio)
                if "picks" in cache and not m.errs("the picks are ignored"):
                    groups = np.intersect1d(groups, cache["picks"][token])
                if m.errs("groups inside the window are left out"):
                    groups = groups[groups * ratio <= position - span]
                parts.append(pages[places.in_pages(m, cache["page_table"][request], groups, ratio)])
            seen[token] = parts
    out, lse = with_rope(m, q, all_positions, ratio > 0, lambda token: np.concatenate(seen[token]), sink)
    return out, lse, *np.split(ring, [window.shape[2]], axis=2)


def rank_attention(m, q, kv, sink, preceding_kv, rows, picks, segment_ids, rank):
    all_positions = places.positions_in_sequences(m, segment_ids)
    groups_before = np.concatenate([[0], np.cumsum((all_positions >= 0) & (all_positions % 4 == 3))])
    first = rank * len(q)
    positions = all_positions[first : first + len(q)]
    recent = np.concatenate([preceding_kv, kv])

    def kv_of(token):
        length = window_length(m, token if m.errs("nothing comes from the rank before") else positions[token])
        end = len(preceding_kv) + token + 1
        start = 0 if m.errs("picks count from the first sequence") else groups_before[first + token - positions[token]]
        return np.concatenate([recent[end - length : end], rows[start + picks[token][picks[token] >= 0]]])

    return with_rope(m, q, positions, True, kv_of, sink)
