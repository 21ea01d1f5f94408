import collections
import itertools
import json

import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.training.data import documents, packing
from dsv4_jax.training.data.documents import Document
from tests.training.small import model

RECORDS = [{"text": "a\u2028b", "id": 1}, {"prompt": "q", "completion": "Größe"}]


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_files_as_people_save_them(tmp_path, newline, encoding):
    texts = {"a.txt": "x\ny", "empty.txt": "", "skip/b.txt": "b", ".git/c.txt": "c", "d.bin": "d"}
    texts["sub/e.JSONL"] = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline=newline)
    assert documents.read([tmp_path], ["*.txt", "sub/*"], ["skip"]) == [
        Document("a.txt", "x\ny"),
        Document("sub/e.JSONL:1", "a\u2028b"),
        Document("sub/e.JSONL:3", "Größe", "q"),
    ]


@pytest.mark.parametrize(
    "line",
    [
        '{"text": "a"',
        "[]",
        '"text"',
        '{"text": 1}',
        '{"prompt": "a"}',
        '{"text": "a", "completion": "b"}',
        '{"text": "\\ud800"}',
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line):
    (tmp_path / "x.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(ValueError, match=r"x\.jsonl:3\b"):
        documents.read([tmp_path])


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        documents.read([tmp_path / "absent"])
    with pytest.raises(ValueError, match="no text"):
        documents.read([tmp_path])
    (tmp_path / "x").write_bytes(b"\xff")
    with pytest.raises(ValueError, match="x is not UTF-8"):
        documents.read([tmp_path])
    with (tmp_path / "x").open("wb") as stream:
        stream.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="up to 1 GiB"):
        documents.read([tmp_path])


def test_the_split():
    texts = [Document(str(n), "x") for n in range(40)]
    kept, held = documents.split(texts, 0.1)
    assert (len(held), sorted(kept + held), documents.split(texts[::-1], 0.1)[1]) == (4, sorted(texts), held)
    assert documents.split([Document("a", "0123456789")], 0.2) == ([Document("a", "01234567")], [Document("a", "89")])
    assert documents.split(texts, 0)[1] == []


@pytest.mark.parametrize("length", [16, 61])
def test_packing_predicts_each_token_once_after_its_own_predecessor(length):
    rng, tokenizer, want = np.random.default_rng(length), dsv4.Tokenizer(model()), collections.Counter()

    def text(most):
        return "".join(map(chr, rng.integers(32, 127, rng.integers(1, most))))

    texts = [Document("", text(200)) for _ in range(30)] + [Document("", text(7), text(7)) for _ in range(300)]
    for document in texts:
        tokens = [*tokenizer.encode((document.prompt or "") + document.text), 1]
        want.update(list(itertools.pairwise(tokens))[len(document.prompt or "") :])
    tokens, segments, mask = packing.pack(texts, tokenizer, [1], length)
    rows, places = np.nonzero(mask)
    assert collections.Counter(zip(tokens[rows, places - 1].tolist(), tokens[mask].tolist(), strict=True)) == want
    assert (segments[rows, places - 1] == segments[mask]).all() and (segments > 0).mean() > 0.85
    with pytest.raises(ValueError, match="x:7 has 103 tokens"):
        packing.pack([Document("x:7", "a" * 100, "b")], tokenizer, [1], length)


def test_each_epoch_has_every_row_in_a_new_order():
    rows = packing.Packed(*[np.arange(7)[:, None]] * 3)
    epochs = np.concatenate([rows.batch(step, 3, seed=0).tokens for step in range(7)]).reshape(3, 7)
    assert (np.sort(epochs) == np.arange(7)).all() and len({tuple(epoch) for epoch in epochs}) == 3
