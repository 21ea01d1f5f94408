"""The compressors."""

import numpy as np

from tests.analysis.ports import places, rows


def pool(m, values, gates, ape, has_previous):
    """One group's pooled row, from the tokens that end with its own."""
    ratio = len(ape)
    if m.errs("ape is added to the values"):
        values = values + np.resize(ape, values.shape)
    elif not m.errs("no ape"):
        gates = gates + np.resize(ape[::-1] if m.errs("ape runs backwards") else ape, gates.shape)
    if ratio == 4:
        d = values.shape[1] // 2
        earlier, own = (np.s_[d:], np.s_[:d]) if m.errs("the two halves are swapped") else (np.s_[:d], np.s_[d:])
        values = np.concatenate([values[:-ratio, earlier], values[-ratio:, own]])
        gates = np.concatenate([gates[:-ratio, earlier], gates[-ratio:, own]])
        if not has_previous and m.errs("the first group overlaps zeros"):
            values, gates = (np.pad(x, ((ratio, 0), (0, 0))) for x in (values, gates))
        if m.errs("no overlap"):
            values, gates = values[-ratio:], gates[-ratio:]
    if m.errs("one gate for all channels"):
        gates = gates.mean(axis=1, keepdims=True)
    if m.errs("a group's last token is left out"):
        values, gates = values[:-1], gates[:-1]
    return m.to_activation(m.sum(m.softmax(gates, 0) * values, 0))


def group_rows(m, values, gates, ape, weight, ends, for_indexer, has_previous=lambda end: True):
    """The rows of the groups whose last tokens have the (index, position) pairs of `ends`."""
    m = m if m.rounds_rows else m.fused()
    ratio = len(ape)
    pooled = np.zeros((len(ends), len(weight)), m.float)
    for row, (index, position) in zip(pooled, ends, strict=True):
        overlaps = ratio == 4 and position >= ratio and has_previous(position)
        tokens = np.s_[index + 1 - ratio * (1 + overlaps) : index + 1]
        row[:] = pool(m, values[tokens], gates[tokens], ape, overlaps)
    positions = np.array([position for _, position in ends], int)
    if m.errs("RoPE at the group's number"):
        positions //= ratio
    elif not m.errs("RoPE at the group's last token"):
        positions -= ratio - 1
    normed = rows.norm(m, pooled, weight)
    return rows.index_queries(m, normed, positions) if for_indexer else rows.kv_rows(m, normed, positions, True)


def compressor(m, values, gates, ape, weight, ratio, for_indexer=False):
    if m.errs("an unfinished group gives a row"):
        values, gates = (np.pad(x, ((0, -len(x) % ratio), (0, 0))) for x in (values, gates))
    ends = [(token, token) for token in range(ratio - 1, len(values), ratio)]
    return group_rows(m, values, gates, ape, weight, ends, for_indexer)


def paged_compressor(
    m, values, gates, ape, weight, context_lens, query_lens, slots, page_table, ring, pages, ratio, **rest
):
    size = ring.shape[1]
    span = size - 8
    if m.errs("padding joins the last request"):
        query_lens[np.flatnonzero(query_lens)[-1]] += len(values) - query_lens.sum()
    for request, tokens, positions in places.requests_of(m, context_lens, query_lens):
        own_ring = ring[places.slot_of(m, slots, request)]
        earlier = own_ring[(positions[0] + np.arange(-span, 0)) % size]
        if m.errs("the state is held in bfloat16"):
            earlier = m.to_bfloat16(earlier)
        if m.errs("a chunk forgets the unfinished group") and len(positions) > 1:
            earlier = np.zeros_like(earlier)
        new = np.concatenate([values[tokens], gates[tokens]], axis=1)
        both = np.split(np.concatenate([earlier, new]), 2, axis=1)
        ends = [(span + offset, p) for offset, p in enumerate(positions) if p % ratio == ratio - 1]
        forgets = m.errs("no overlap in decode") and len(positions) == 1
        made = group_rows(m, *both, ape, weight, ends, "for_indexer" in rest, lambda _, forgets=forgets: not forgets)

        groups = np.array([position // ratio for _, position in ends], int)
        index = places.in_pages(m, page_table[request], groups, ratio)
        pages[index] = made[:, : pages.shape[2]]
        if "rope_pages" in rest:
            rest["rope_pages"][index] = made[:, pages.shape[2] :]
        kept = np.s_[:size] if m.errs("a long chunk keeps its first tokens") else np.s_[-size:]
        own_ring[positions[kept] % size] = new[kept]
    return (ring, pages, rest["rope_pages"]) if "rope_pages" in rest else (ring, pages)


def rank_compressor(
    m, values, gates, ape, weight, preceding_values, preceding_gates, segment_ids, rank, ratio, for_indexer=False
):
    positions = places.positions_in_sequences(m, segment_ids).reshape(segment_ids.shape)[rank]
    halo = len(preceding_values)
    ends = [(halo + token, p) for token, p in enumerate(positions) if p >= 0 and p % ratio == ratio - 1]
    if m.errs("a group that begins on the rank before is dropped"):
        ends = [(index, position) for index, position in ends if index - halo >= ratio - 1]
    if m.errs("nothing comes from the rank before"):
        preceding_values = preceding_gates = np.zeros_like(preceding_values)
    both = np.concatenate([preceding_values, values]), np.concatenate([preceding_gates, gates])
    made = group_rows(m, *both, ape, weight, ends, for_indexer)
    return np.pad(made, ((0, -(-len(values) // ratio) - len(made)), (0, 0)))
