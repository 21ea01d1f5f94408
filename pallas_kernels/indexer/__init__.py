"""The indexer's scores, and their top k."""
