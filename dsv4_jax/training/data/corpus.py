"""From files to documents."""

import re
from collections.abc import Iterator

from dsv4_jax.training.data import json_values
from dsv4_jax.training.data.documents import Document, text_parts
from dsv4_jax.training.data.files import TableFile, TextFile, content_suffix
from dsv4_jax.training.data.records import Layout
from dsv4_jax.training.data.report import Report

_HELD_OUT_NAME = re.compile(r"\b(test|validation|valid|val|dev)\b", re.IGNORECASE)
"""As the hub names the files of such splits: test-00000-of-00001.parquet."""
_PLAIN_TEXT_REMARKS = {
    ".json": "Read as plain text, as JSON that holds no records",
    ".csv": "Read as plain text, and not as tables",
    ".tsv": "Read as plain text, and not as tables",
}


def documents_in(file: TableFile | TextFile, layout: Layout, report: Report) -> Iterator[Document]:
    """Makes a document of each record, or of a file that holds none. A long text gives several.

    Args:
        file: From `open_files`.
        layout: Where the records hold what.
        report: Is told which documents were left out since they have nothing to predict.

    Yields:
        The documents that have something to predict.
    """
    is_empty = True
    for document in _all_documents(file, layout, report):
        is_empty = False
        if "\0" in document.text or "\0" in (document.prompt or ""):  # JSON has spelled it out, as \u0000.
            report.add("Read with their NULs, which may be misread UTF-16", document.name)
        if document.text:
            yield document
        else:
            report.add("Skipped, with nothing to predict", document.name)
    if is_empty:
        report.add("Skipped, with nothing to predict", str(file.path))


def _all_documents(file: TableFile | TextFile, layout: Layout, report: Report) -> Iterator[Document]:
    name = str(file.path)
    if isinstance(file, TableFile):
        from dsv4_jax.training.data import tables  # Other data need not wait for pyarrow.

        records = tables.read_records(file.path, file.kind, layout, report)
    elif file.holds_records:
        records = json_values.read_values(name, file.blocks)
    else:
        if remark := _PLAIN_TEXT_REMARKS.get(content_suffix(file.path)):
            report.add(remark, name)
        yield from text_parts(name, file.blocks)
        return

    if _HELD_OUT_NAME.search(file.path.name):
        report.add("Read for training, although named like a test set", name)
    for record_name, record in records:
        document = layout.to_document(record_name, record)
        if document.prompt is None:
            yield from text_parts(record_name, [document.text])
        else:
            yield document
