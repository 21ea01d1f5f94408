"""From files to documents."""

from collections.abc import Sequence
from pathlib import Path

from dsv4_jax.training.data import records
from dsv4_jax.training.data.documents import Document
from dsv4_jax.training.data.files import DataFile, read_files
from dsv4_jax.training.data.report import Report


def parse_files(files: Sequence[DataFile], report: Report, field: str | None = None) -> list[Document]:
    """Makes a document of each record, and of each file that holds none.

    Args:
        files: From `read_files`.
        report: Is told which documents were left out since they have nothing to predict.
        field: Which of `records.FIELDS` to take from a record that has several.

    Returns:
        The documents, of which there is at least one.
    """
    documents = []
    for file in files:
        if file.holds_records:
            found = list(records.parse(file.name, file.text, field))
        else:
            found = [Document(file.name, file.text)]
            if file.text and file.name.lower().endswith(".json"):
                report.add("Read as plain text, as JSON that holds no records", file.name)
        if not found:
            report.add("Skipped, with nothing to predict", file.name)
        for document in found:
            if "\0" in document.text or "\0" in (document.prompt or ""):  # JSON has spelled it out, as \u0000.
                report.add("Read with their NULs, which may be misread UTF-16", document.name)
            if document.text:
                documents.append(document)
            else:
                report.add("Skipped, with nothing to predict", document.name)
    if not documents:
        raise ValueError(". ".join(["there is no text to train on", *report.lines()]))
    return documents


def read_documents(paths: Sequence[Path]) -> list[Document]:
    """The documents in files and folders, as `dsv4 train` reads them by default."""
    report = Report()
    return parse_files(read_files(paths, report), report)
