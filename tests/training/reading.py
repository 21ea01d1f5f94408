"""The documents that data files give, before any is held out or tokenized."""

from pathlib import Path

from dsv4_jax.training.data.corpus import documents_in
from dsv4_jax.training.data.files import open_files
from dsv4_jax.training.data.finder import find_files
from dsv4_jax.training.data.records import Layout
from dsv4_jax.training.data.report import Report


def documents_and_remarks(*paths, field=None, columns=None, **patterns):
    report = Report()
    layout = Layout(field, columns or {})
    files = open_files(find_files([Path(path) for path in paths], report, **patterns), layout, report)
    return [document for file in files for document in documents_in(file, layout, report)], report.lines()


def read(*paths, **options):
    """The prompt and the text of each document, and the lines of the report."""
    documents, remarks = documents_and_remarks(*paths, **options)
    return [(document.prompt, document.text) for document in documents], remarks
