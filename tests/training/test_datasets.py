"""Parquet, Arrow, the `datasets` library's folders and gzip; and the file of rows that they all become."""

import gzip
import json
import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dsv4_jax as dsv4
from dsv4_jax.training.data import documents, encoding, files, json_values, packing
from tests.release.commands import STORED
from tests.training.reading import read

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "weight": 1}]
RECORDS = [
    *({"text": f"Größe {n}\r\n" * (1 + n % 20), "id": n} for n in range(1, 150)),
    *({"prompt": f"{n} and {n}", "completion": f" {2 * n}"} for n in range(150)),
    {"messages": CHAT},
]
TABLE = pa.Table.from_struct_array(pa.array(RECORDS))  # Every row has every column, with null where it has no value.
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tokenizer():
    return dsv4.Tokenizer(STORED / "base")


def write_arrow(name, table=TABLE, new=pa.ipc.new_stream):
    with new(str(name), table.schema) as writer:
        writer.write_table(table, max_chunksize=200)


def save_to_disk(name, table=TABLE):
    """The files of `datasets` 5, with the cache that its `map` leaves there."""
    Path(name).mkdir(parents=True)
    shards = {"data-00000-of-00002.arrow": table[:100], "data-00001-of-00002.arrow": table[100:]}
    for shard, part in (shards | {"cache-b356e5834d181d18.arrow": table}).items():
        write_arrow(Path(name, shard), part)
    Path(name, "state.json").write_text(json.dumps({"_data_files": [{"filename": shard} for shard in shards]}))
    Path(name, "dataset_info.json").write_text('{"description": ""}')


WRITERS = {
    "a.jsonl": lambda name: Path(name).write_bytes(LINES),
    "a.jsonl.gz": lambda name: Path(name).write_bytes(gzip.compress(LINES[:999]) + gzip.compress(LINES[999:])),
    "a.JSON.GZ": lambda name: Path(name).write_bytes(gzip.compress(json.dumps(RECORDS[::-1]).encode())),
    "a.parquet": lambda name: pq.write_table(TABLE, name, row_group_size=200, write_page_checksum=True),
    "a.parquet.gzip": lambda name: pq.write_table(TABLE, name, compression="gzip"),
    "a.arrow": write_arrow,
    "a.feather": lambda name: write_arrow(name, new=pa.ipc.new_file),
    "saved": save_to_disk,
}


def written(name):
    WRITERS[name](name)
    return Path(name)


def all_rows(dataset):
    return [next(side.batches(len(side))) for side in (dataset.training, dataset.validation)]


@pytest.mark.parametrize("name", list(WRITERS)[1:])
def test_each_format_gives_the_rows_of_json_lines(name, tokenizer):
    want = dsv4.read_dataset(written("a.jsonl"), tokenizer, "want.rows", length=64)
    got = dsv4.read_dataset(written(name), tokenizer, "got.rows", length=64)
    np.testing.assert_equal(all_rows(got), all_rows(want))
    assert got.validation_bytes == want.validation_bytes > 0


def test_messages_of_arrows_type_json_are_parsed():
    messages = pa.array([json.dumps(message) for message in CHAT], pa.json_())
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], messages)}), "a.parquet")
    assert read("a.parquet") == ([("Q", "A")], [])


@pytest.mark.parametrize("name", ["a.parquet", "a.json"])
@pytest.mark.parametrize(
    ("columns", "want"),
    [
        ({}, (None, "T")),
        ({"text": "body"}, (None, "B")),
        ({"prompt": "body", "completion": "label"}, ("B", "L")),
        ({"prompt": "text", "completion": "label"}, ("T", "L")),
        ({"messages": "turns"}, ("Q", "A")),
    ],
)
def test_columns_are_named(name, columns, want):
    record = {"body": "B", "text": "T", "label": "L", "turns": CHAT}
    pq.write_table(pa.Table.from_pylist([record]), "a.parquet")
    Path("a.json").write_text(json.dumps([record]))
    assert read(name, columns=columns)[0] == [want]


def test_the_summary_names_unread_columns_empty_rows_and_test_sets():
    pq.write_table(pa.table({"text": ["a", None], "input": ["b", "c"]}), "test-00000-of-00001.parquet")
    assert read(".")[1] == [
        "Read for training, although named like a test set: test-00000-of-00001.parquet",
        "Read without the columns input: test-00000-of-00001.parquet",
        "Skipped, with nothing to predict: test-00000-of-00001.parquet[1]",
    ]


@pytest.mark.parametrize(
    ("names", "values", "columns", "message"),
    [
        (["id", "body"], ["1", "a"], {}, r"a\.arrow: .* here is id, body\. Name other columns with --text-column"),
        (["text"], ["a"], {"text": "body"}, r'a\.arrow: it has no "body", but text'),
        (["text", "text"], ["a", "b"], {}, r'a\.arrow has 2 columns that are called "text"'),
        (["text", "messages"], ["a", CHAT], {}, r'a\.arrow\[0\]: it has both "text" and "messages"'),
        (["body"], [7], {"text": "body"}, r'a\.arrow\[0\]: "body" must be a string, got 7'),
    ],
)
def test_a_table_that_is_ambiguous_is_refused(names, values, columns, message):
    write_arrow("a.arrow", pa.table([[value] for value in values], names=names))
    with pytest.raises(ValueError, match=message):
        read("a.arrow", columns=columns)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet", "a.arrow", "a.feather"])
@pytest.mark.parametrize("damage", ["half", "end", "noise"])
def test_a_damaged_file_is_refused_by_name(name, damage):
    content = written(name).read_bytes()
    middle = len(content) // 2
    noisy = content[:1000] + b"\xff" * 100 + content[1100:]  # In the first column, which is one that is read.
    Path(name).write_bytes({"half": content[:middle], "end": content[:-8], "noise": noisy}[damage])
    with pytest.raises(ValueError, match=f"{name} is .*cut short.* damaged"):
        read(name)


def test_what_cannot_be_read_says_what_to_do():
    Path("a.jsonl.zst").write_bytes(pa.compress(LINES, "zstd", asbytes=True))
    with pytest.raises(ValueError, match=r"a\.jsonl\.zst is compressed with zstd"):
        read("a.jsonl.zst")
    reader, writer = os.pipe()
    os.write(writer, written("a.parquet").read_bytes()[:100])
    with pytest.raises(ValueError, match="holds Parquet, which cannot be read through a pipe"):
        read(f"/dev/fd/{reader}")
    os.close(reader)
    os.close(writer)


def test_the_splits_of_a_saved_dataset_are_not_mixed_and_no_shard_may_be_missing():
    save_to_disk("d/train")
    save_to_disk("d/test")
    Path("d/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(ValueError, match="d has the splits train, test: name those to train on, as in d/train"):
        read("d")
    assert len(read("d", exclude=["test"])[0]) == len(read("d/train")[0]) == len(RECORDS)

    Path("d/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(FileNotFoundError, match=r"00001-of-00002\.arrow is missing, and d/train/state\.json lists it"):
        read("d/train")
    Path("d/train/state.json").write_text('{"_data_files": [{"filename": "../test/data-00000-of-00002.arrow"}]}')
    with pytest.raises(ValueError, match=r"state\.json does not list the shards"):
        read("d/train")


@pytest.mark.parametrize("block_bytes", [1, 7])
def test_blocks_may_end_anywhere(block_bytes, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block_bytes)
    records = [{"ok": False, "n": -1.5e-7, "text": f"{n}ö😀\n"} for n in range(20)]
    for text in (json.dumps(records, indent=1), "\n".join(json.dumps(r, ensure_ascii=False) for r in records)):
        Path("a.jsonl").write_text(text, "utf-8-sig", newline="\r\n")
        assert read("a.jsonl")[0] == [(None, record["text"]) for record in records]

    for text in (json.dumps(records)[:-50] + "?" * 50, json.dumps(records, indent=1).replace('"17', "17")):
        with pytest.raises(json.JSONDecodeError) as want:
            json.loads(text)
        Path("a.jsonl").write_text(text)
        with pytest.raises(ValueError, match=f"line {want.value.lineno}, column {want.value.colno}$"):
            read("a.jsonl")
    Path("a.txt").write_bytes("ö".encode() * 20 + b"\xc3(")
    with pytest.raises(ValueError, match=r"at byte 40\)"):
        read("a.txt")


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(json_values, "MAX_RECORD", 1000)
    Path("a.jsonl").write_text("".join(json.dumps({"text": "x" * size}) + "\n" for size in (900, 900, 1200)))
    with pytest.raises(ValueError, match=r"a\.jsonl:3 is longer than the limit of 1,000 characters"):
        read("a.jsonl")


def test_rows_are_made_again_only_if_something_has_changed(tokenizer, capsys):
    def tokenizes(tokenizer=tokenizer, **how):
        dsv4.read_dataset(".", tokenizer, "a.rows", **{"length": 64} | how)  # The rows lie among the data.
        return "nothing is tokenized" not in capsys.readouterr().err

    Path("a.txt").write_text("Some words to train on.")
    assert tokenizes() and not tokenizes()
    Path("a.txt").rename("b.txt")
    assert not tokenizes()
    Path("b.txt").write_text("Other words to train on.")
    assert tokenizes() and tokenizes(length=32) and tokenizes(dsv4.Tokenizer("demo"), length=32)
    assert sorted(os.listdir()) == ["a.rows", "b.txt"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-40], "is cut short or damaged"),
        (lambda content: content[:100] + content[200:], "is damaged: its size"),
        (lambda content: content[:100] + b"\x55" + content[101:], "is damaged: a row differs"),
        (lambda content: content[:12] + b"\2" + content[13:], "has format 2"),
        (lambda _: LINES, "is no file of rows"),
    ],
)
def test_a_damaged_file_of_rows_is_refused_and_stays(change, message, tokenizer):
    Path("a.txt").write_text("Some words to train on.")
    dsv4.read_dataset("a.txt", tokenizer, "a.rows")
    changed = change(Path("a.rows").read_bytes())
    Path("a.rows").write_bytes(changed)
    with pytest.raises(ValueError, match=f"a.rows {message}"):
        all_rows(dsv4.read_dataset("a.txt", tokenizer, "a.rows"))
    assert Path("a.rows").read_bytes() == changed


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
def test_memory_does_not_grow_with_the_data(name, tokenizer, monkeypatch):
    """With small buffers, this shows Python's and NumPy's memory. `bench.dataset` measures all, at a real size."""
    monkeypatch.setattr(files, "_BLOCK_BYTES", 1 << 12)
    monkeypatch.setattr(documents, "_MIN_PART", 1 << 12)
    monkeypatch.setattr(documents, "_MAX_CHUNK", 1 << 14)
    monkeypatch.setattr(encoding, "_CHARACTERS_AT_ONCE", 1 << 12)
    monkeypatch.setattr(encoding, "_MAX_THREADS", 1)
    monkeypatch.setattr(packing, "_WINDOW_TOKENS", 1 << 13)
    monkeypatch.setattr(tokenizer, "encode_batch", lambda texts, _: [[5] * (len(text) // 2) for text in texts])

    def peak(count):
        records = [json.dumps({"text": random.Random(n).randbytes(400).hex(" ")}) for n in range(count)]
        layouts = {"a.jsonl": "\n".join(records), "a.json": f"[{','.join(records)}]", "a.txt": f"A {records}"}
        Path(name).write_text(layouts[name])
        tracemalloc.start()
        try:
            dsv4.read_dataset(name, tokenizer, f"{count}.rows", length=128)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(600) < 1.3 * peak(100)
