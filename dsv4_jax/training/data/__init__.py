"""Private: from a user's files to rows of tokens.

`files` finds and reads the files, `corpus` turns them into `documents`, with `records` for JSON, and `packing`
tokenizes the documents into rows. What is left out on the way goes into a `report`.
"""

__all__: list[str] = []
