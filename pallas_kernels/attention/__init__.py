"""Sparse attention over the sliding window and the compressed KV rows, which serves CSA and HCA layers alike.

Start with `forward`. `tile_scheduler` cuts the work up, for it and for `backward`.
"""
