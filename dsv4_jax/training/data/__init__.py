"""Private: from a user's files to a file of rows of tokens. No stage holds more than a bounded part of the data.

finder, saved_datasets   Which files are meant.
files                    What kind each is. It opens them, and `json_values` and `tables` read their records.
corpus, records          Documents from texts and records.
split                    Sorts the documents on disk by a hash of their content, and holds some out.
encoding, packing        Tokens, in rows of one length.
rows_file, dataset       The file of rows, which is mapped from disk, and what they were made from.
reader                   Runs these stages, and gives the user a `report` of what was left out.
"""

__all__: list[str] = []
