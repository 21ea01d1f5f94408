"""From documents to rows: holding out, tokenizing and packing."""

import collections
import inspect
import itertools

import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.text import chat
from dsv4_jax.training.data import documents
from dsv4_jax.training.data.dataset import learn_tokenizer, make_dataset
from dsv4_jax.training.data.documents import Document, Split, split
from dsv4_jax.training.data.encoding import encode
from dsv4_jax.training.data.packing import PackedRows, pack_rows
from dsv4_jax.training.data.report import Report
from tests.release.commands import STORED


@pytest.fixture(scope="module")
def tokenizer():
    """It has the chat format's markers, and 26 merges."""
    return dsv4.Tokenizer(STORED / "base")


def words(count, seed):
    return " ".join(map(str, np.random.default_rng(seed).integers(0, 10**4, count)))


def size(side):
    return sum(len(document.text) for document in side)


@pytest.mark.parametrize("sizes", [[200_000, 200], [200_000, 200_000], [10_000], [50] * 400, [10, 100, 1000, 10_000]])
@pytest.mark.parametrize("seed", range(3))
def test_the_share_is_held_out_whatever_the_sizes(sizes, seed):
    texts = [Document(str(n), words(count, (seed, n))) for n, count in enumerate(sizes)]
    training, validation = split(texts, 0.05)
    assert size(validation) / size(texts) == pytest.approx(0.05, rel=0.01)
    parts = collections.defaultdict(str)
    for document in [*training, *validation]:
        parts[document.name.removeprefix("the end of ")] += document.text
    assert parts == {document.name: document.text for document in texts}


def test_records_are_held_out_whole_and_their_copies_with_them():
    records = [Document(str(n), f"{n % 50:04}", "prompt") for n in range(100)]
    training, validation = split(records, 0.1)
    assert len(validation) == 10 and sorted(training + validation) == sorted(records)
    assert not {document.text for document in training} & {document.text for document in validation}
    renamed = [document._replace(name="") for document in reversed(records)]
    assert [document.text for document in split(renamed, 0.1).validation] == [document.text for document in validation]


def test_the_split_of_little_data():
    assert split([Document("a", "0123456789")], 0.2) == ([Document("a", "01234567")], [Document("the end of a", "89")])
    short = Document("short", "x", "prompt")
    long = Document("long", "xyz", "prompt")
    assert split([short, long], 0.05) == ([long], [short])
    assert split([short], 0.5) == ([short], [])
    assert split([Document("a", "0123456789"), short], 0).validation == []


@pytest.mark.parametrize("text", [inspect.getsource(inspect), "汉字写的一行。\n" * 3000], ids=["code", "chinese"])
def test_a_text_in_chunks_has_the_tokens_of_the_whole(text, monkeypatch):
    monkeypatch.setattr(documents, "_MIN_CHUNK", 20)
    demo = dsv4.Tokenizer("demo")
    (encoded,) = encode([Document("a", text)], demo)
    assert encoded.tokens.tolist() == [*demo.encode(text), demo.eos_id]


@pytest.mark.parametrize("texts", [["word " * 200_000], ["x" * 1_000_000], ["word " * 4000] * 50], ids=len)
def test_the_tokenizer_gets_a_bounded_amount_at_once(texts, tokenizer, monkeypatch):
    amounts = []

    def encode_batch(chunks, markers):
        amounts.append(sum(map(len, chunks)))
        return [[5]] * len(chunks)

    monkeypatch.setattr(tokenizer, "encode_batch", encode_batch)
    many = [Document("", text) for text in texts]
    list(encode(many, tokenizer))
    assert sum(amounts) == 1_000_000 and max(amounts) < 350_000

    monkeypatch.setattr("dsv4_jax.training.data.dataset.vocabulary.learn", lambda texts, *_: max(map(len, texts)))
    assert learn_tokenizer(Split(many, []), 300, markers=False) < 70_000


def test_markers_are_text_unless_asked_for(tokenizer):
    formatted = Document("a", f"{chat.ANSWER}A{chat.END}", prompt=f"{chat.START}{chat.USER}Q{chat.ASSISTANT}")
    report = Report()
    rows = make_dataset(Split([formatted], []), tokenizer, 128, True, report).training
    prompt = tokenizer.encode_chat([{"role": "user", "content": "Q"}])
    assert rows.tokens[rows.segment_ids > 0].tolist() == [*prompt, *tokenizer.encode("A", bos=False), tokenizer.eos_id]
    assert rows.mask.sum() == 3 and report.lines() == []

    rows = make_dataset(Split([formatted], []), tokenizer, 128, False, report).training
    assert tokenizer.decode(rows.tokens[rows.mask]) == formatted.text
    assert report.lines() == [f"{chat.START} stays text, without --markers, in: a"]


@pytest.mark.parametrize("length", [16, 61])
def test_packing_predicts_each_token_once_after_its_own_predecessor(length, tokenizer):
    rng = np.random.default_rng(length)

    def text(most):
        return "".join(map(chr, rng.integers(32, 127, rng.integers(1, most))))

    texts = [Document("", text(200)) for _ in range(30)] + [Document("", text(7), text(7)) for _ in range(300)]
    want = collections.Counter()
    for document in texts:
        given = tokenizer.encode(document.prompt or "")
        want.update(itertools.pairwise([given[-1], *tokenizer.encode(document.text, bos=False), tokenizer.eos_id]))

    tokens, segment_ids, mask = pack_rows(encode(texts, tokenizer), length)
    rows, places = np.nonzero(mask)
    assert collections.Counter(zip(tokens[rows, places - 1].tolist(), tokens[mask].tolist(), strict=True)) == want
    assert (segment_ids[rows, places - 1] == segment_ids[mask]).all() and (segment_ids > 0).mean() > 0.85
    with pytest.raises(ValueError, match="x:7 has 103 tokens"):
        pack_rows(encode([Document("x:7", "z" * 100, "b")], tokenizer), length)


def test_each_epoch_has_every_row_in_a_new_order():
    rows = PackedRows(*[np.arange(7)[:, None]] * 3)
    epochs = np.concatenate([rows.batch(step, 3, seed=0).tokens for step in range(7)]).reshape(3, 7)
    assert (np.sort(epochs) == np.arange(7)).all() and len({tuple(epoch) for epoch in epochs}) == 3
    assert [batch.tokens.ravel().tolist() for batch in rows.batches(4)] == [[0, 1, 2, 3], [4, 5, 6, 0]]
