"""The memory and the time that a dataset takes, by the size of its text. It needs no GPU.

    python -m dsv4_jax.bench.dataset 200 2000 --format parquet

For each size in MB, it writes records that are cut from Python's standard library. One new process then makes their
rows with the demo's tokenizer, and another finds those rows again, as a run that resumes does.
"""

import argparse
import concurrent.futures
import gzip
import itertools
import json
import multiprocessing
import random
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.data.reader import read_dataset

FORMATS = ("parquet", "arrow", "jsonl", "jsonl.gz", "txt")
_RECORD_CHARACTERS = (100, 4000)
_RECORDS_IN_A_BATCH = 1000
_SCHEMA = pa.schema({"text": pa.string()})


def measure(megabytes: float, data_format: str) -> dict[str, float]:
    """The peak resident memory and the seconds of the `first` process and of the `second`, and the rows' size."""
    results: dict[str, float] = {"text_mb": megabytes}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, f"data.{data_format}")
        rows = Path(folder, "data.rows")
        _write(data, data_format, _texts(megabytes * 1e6))
        for name in ("first", "second"):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak_bytes = process.submit(_read, data, rows).result()
            results[f"{name}_seconds"] = round(seconds, 1)
            results[f"{name}_peak_mb"] = round(peak_bytes / 1e6)
        results["rows_mb"] = round(rows.stat().st_size / 1e6)
    return results


def _read(data: Path, rows: Path) -> tuple[float, int]:
    """The seconds until the first batch, and the most resident bytes that this process has had, as Linux counts."""
    start = time.perf_counter()
    read_dataset(data, Tokenizer("demo"), rows).training.batch(0, 8)
    seconds = time.perf_counter() - start
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, 1024 * int(status["VmHWM"].removesuffix("kB"))


def _texts(total_bytes: float) -> Iterator[str]:
    """Texts of ASCII, which their numbers make distinct."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    library = "".join(source.read_text("ascii", errors="ignore") for source in sources)
    rng = random.Random(0)
    for number in itertools.count():
        start = rng.randrange(len(library))
        text = f"# {number}\n{library[start : start + rng.randint(*_RECORD_CHARACTERS)]}"
        yield text
        total_bytes -= len(text)
        if total_bytes <= 0:
            return


def _write(file: Path, data_format: str, texts: Iterator[str]) -> None:
    if data_format in ("parquet", "arrow"):
        open_writer = pq.ParquetWriter if data_format == "parquet" else pa.ipc.new_stream
        with open_writer(str(file), _SCHEMA) as writer:
            for batch in itertools.batched(texts, _RECORDS_IN_A_BATCH):
                writer.write_batch(pa.record_batch([batch], _SCHEMA))
        return
    with gzip.open(file, "wt", compresslevel=1) if data_format == "jsonl.gz" else file.open("w") as stream:
        for text in texts:
            stream.write(text if data_format == "txt" else json.dumps({"text": text}) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("megabytes", type=float, nargs="+", help="The sizes of the text.")
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0])
    arguments = parser.parse_args()
    for size in arguments.megabytes:
        print(json.dumps(measure(size, arguments.format)), flush=True)
