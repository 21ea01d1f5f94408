"""Where tokens and rows lie: in requests, pages and rings, and among ranks."""

import numpy as np

PAGE = 128


def requests_of(m, context_lens, query_lens):
    """Yields each request's number, the slice of its tokens, and their positions."""
    start = 0
    for request, (context_len, query_len) in enumerate(zip(context_lens, query_lens, strict=True)):
        if m.errs("every chunk starts at position 0"):
            context_len = 0
        if m.errs("the first request's context for all"):
            context_len = min(context_lens[0], context_len)
        if query_len:
            yield request, slice(start, start + query_len), context_len + np.arange(query_len)
        start += query_len


def slot_of(m, slots, request):
    return request if m.errs("a request's slot is its place in the batch") else slots[request]


def in_pages(m, table, groups, ratio):
    """The index of these groups' rows in the pages."""
    pages, rows = np.divmod(groups, PAGE // ratio)
    if m.errs("a request's pages are consecutive"):
        return (table[0] + pages) % (table.max() + 1), rows
    return table[pages], rows


def positions_in_sequences(m, segment_ids):
    """The position of each token of all ranks, or -1 for padding."""
    ids = segment_ids.ravel()
    if m.errs("packed sequences are one"):
        ids = np.minimum(ids, 1)
    if m.errs("padding is a sequence"):
        ids = ids + 1
    positions = np.zeros(len(ids), int)
    for token in range(1, len(ids)):
        begins_rank = token % segment_ids.shape[1] == 0
        if ids[token] == ids[token - 1] and not (begins_rank and m.errs("positions start anew on each rank")):
            positions[token] = positions[token - 1] + 1
    return np.where(ids == 0, -1, positions)
