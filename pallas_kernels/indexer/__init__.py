"""The lightning indexer of CSA layers: its scores, by `shared` or `paged`, and then `top_k` of them."""
