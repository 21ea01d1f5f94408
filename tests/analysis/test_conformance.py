"""`op.check` passes right ports, whatever their type and their order of summation, and fails every planted mistake."""

import dataclasses

import jax
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.analysis.conformance import solving
from dsv4_jax.quant.formats import FP8_ACTIVATIONS
from tests.analysis import kit, ports
from tests.analysis.ports.machine import Machine
from tests.analysis.ports.mistakes import BACKWARD_MISTAKES, MISTAKES, RELEASE

MARGIN = 2
"""Each limit is at least so many times a right port's error, and each mistake is so many times past a limit."""


def test_every_op_has_mistakes_planted():
    assert {name for name, mode in MISTAKES if mode == RELEASE} == set(dsv4.goldens(kit.CONFIG))
    assert sum(map(len, MISTAKES.values())) >= 40


@pytest.mark.parametrize(("name", "mode"), MISTAKES, ids=str)
def test_right_ports_agree(name, mode):
    for float in kit.RIGHT_TYPES:
        report = kit.check(name, mode, float=float)
        assert all(case.share_of_tolerance <= 1 / MARGIN for case in report.cases.values()), report


@pytest.mark.parametrize(("name", "mode"), MISTAKES, ids=str)
def test_each_mistake_is_found(name, mode):
    cases = list(kit.op_of(name, mode)._definition.cases)

    def is_found(mistake):
        reports = (kit.check(name, mode, cases=[case], mistake=mistake).cases[case] for case in cases)
        return any(report.share_of_tolerance >= MARGIN for report in reports)

    assert [mistake for mistake in MISTAKES[name, mode] if not is_found(mistake)] == []


@pytest.mark.parametrize(("name", "mode"), BACKWARD_MISTAKES, ids=str)
def test_gradients_by_hand_agree_and_each_mistake_in_them_is_found(name, mode):
    def share(**options):
        return np.max([case.share_of_tolerance for case in kit.check_gradients(name, mode, **options).cases.values()])

    assert all(share(float=float) <= 1 / MARGIN for float in kit.RIGHT_TYPES), kit.check_gradients(name, mode)
    assert [mistake for mistake in BACKWARD_MISTAKES[name, mode] if share(mistake=mistake) < MARGIN] == []


# What a report says.


def test_a_report_names_the_case_and_the_rows_and_channels_that_are_off():
    op = kit.op_of("attention")

    def port(**inputs):
        out, lse = map(np.array, op.golden(**inputs))
        if inputs["sink"].max() > 90:
            out[[3, 4, 5, 9], 1, 448:] += 1
        return dict(lse=lse, out=out)

    report = op.check(port)
    assert not report and report.failed == ["extreme_sinks"]
    outputs = report.cases["extreme_sinks"].outputs
    assert outputs["lse"] and outputs["out"].where == dict(tokens=[3, 4, 5, 9], heads=[1], channels=[*range(448, 512)])
    assert repr(report).startswith(
        "attention DIFFERS in 1 of 5 cases: extreme_sinks.\n"
        "  extreme_sinks: out is off at tokens 3-5, 9; heads 1; channels 448-511: largest error"
    )
    assert repr(report).endswith("\n  It agrees in random, few_rows, leading_gaps, large_logits.")
    bars, heatmap, _ = report.plot().axes
    assert [bar.get_width() > 1 for bar in bars.patches] == [name == "extreme_sinks" for name in report.cases]
    assert np.flatnonzero(heatmap.images[0].get_array().max(axis=1) > 0.1).tolist() == [3, 4, 5, 9]


@pytest.mark.parametrize(
    ("name", "mistake", "failed", "words"),
    [
        ("paged_compressor_4", "no overlap in decode", ["decode", "block_scales"], "pages is off at pages"),
        ("moe", "the routing weight comes after w2", None, "random: y is off at tokens all; channels all"),
        ("moe", "the routing weight comes after w2", None, "(OVER the limit 0.004); many errors are small"),
        ("paged_compressor_4", "a request's slot is its place in the batch", None, "state is overwritten"),
        ("indexer", "the last of equal scores wins", ["ties"], "a later one is chosen over an earlier one"),
        ("indexer", "picks are padded with 0", None, "an index is chosen twice"),
        ("compressor_4", "softmax without its maximum", ["large_gates"], "a NaN or an infinity"),
    ],
)
def test_a_report_points_at_the_kind_of_mistake(name, mistake, failed, words):
    report = kit.check(name, mistake=mistake)
    assert words in repr(report) and failed in (None, report.failed)


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (lambda logits, bias: 1 / 0, "the port raised ZeroDivisionError('division by zero') at test_conformance.py:"),
        (lambda logits, bias: logits, "the op gives experts, weights, and the port gave 1 of these 2"),
        (lambda logits, bias: dict(experts=logits), "the result lacks weights"),
        (lambda logits, bias: (logits, logits), "experts must have shape [515, 3], got [515, 6]"),
        (lambda logits, bias: (logits[:, :3], logits[:, :3]), "experts must hold integers"),
        (lambda logits, bias: (None, None), "experts must hold real numbers"),
    ],
)
def test_a_port_that_raises_or_gives_the_wrong_form_differs_in_every_case(port, words):
    report = kit.op_of("routing").check(port)
    assert report.failed == list(report.cases) and words in repr(report)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: op.check(None), "port must be a function of x, weight"),
        (lambda op: op.check(op.golden, arrays="cupy"), "arrays must be 'jax' or 'numpy' or 'torch'"),
        (lambda op: op.check(op.golden, cases=["decode"]), "each of cases of norm must be 'random' or"),
        (lambda op: op.check(op.golden, cases=[]), "each of cases of norm"),
        (lambda op: op.before_rounding(), "norm does not round"),
        (lambda op: dsv4.goldens(kit.CONFIG, "qat"), "numerics must be 'release' or 'exact' or 'mxfp8'"),
        (lambda op: dsv4.goldens(kit.CONFIG, index_format="fp4"), "index_format must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(kit.op_of("norm"))


# State.


def test_the_state_that_comes_out_goes_in_again_and_ends_in_the_rows_of_the_whole_sequence():
    op = kit.op_of("paged_compressor_4")
    inputs = op.cases()["decode"]
    whole = kit.op_of("compressor_4").cases()["random"]
    request = inputs["context_lens"].argmax()  # It has several pages.
    is_it = np.arange(len(inputs["slots"])) == request
    start = 0
    for length in [1, 2, 1, 1, 20, 7, 26, 26, 26, 17, 1, 1, 6]:
        tokens = {key: np.resize(np.asarray(whole[key])[start:], inputs[key].shape) for key in ("values", "gates")}
        inputs |= whole | tokens | dict(context_lens=start * is_it, query_lens=length * is_it)
        inputs |= op.golden(**inputs)._asdict()
        start += length
    assert start == len(whole["values"])
    pages = np.concatenate([inputs["pages"].dequantize(), np.asarray(inputs["rope_pages"], np.float32)], axis=2)
    want = np.asarray(kit.op_of("compressor_4").golden(**whole), np.float32)
    np.testing.assert_array_equal(np.vstack(pages[np.asarray(inputs["page_table"][request, :2])])[: len(want)], want)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("query_lens", lambda x: x + 1, "query_lens sum to"),
        ("context_lens", lambda x: x - 1, "each of context_lens must be"),
        ("context_lens", lambda x: x + 128, "page_table lacks a page for the 129 tokens of request 0"),
        ("slots", lambda x: x // 2, "slots must differ"),
        ("slots", lambda x: x + 3, "each of slots must be"),
        ("page_table", lambda x: x + 1000, "each of page_table must be"),
        ("ring", lambda x: x[:, :8], "ring must have shape .slots, ring, 2·width. with ring = 16"),
        ("pages", lambda x: dataclasses.replace(x, format=FP8_ACTIVATIONS), "pages must be packed in .* each 64"),
    ],
)
def test_requests_that_the_cache_cannot_hold_are_refused(name, change, message):
    op = kit.op_of("paged_compressor_4")
    inputs = jax.device_get(solving.hard_case(op.name, op._definition, "decode"))
    with pytest.raises(ValueError, match=message):
        op.golden(**inputs | {name: change(inputs[name])})


def test_the_ranks_rows_in_their_owners_order_are_those_of_each_sequence():
    op = kit.op_of("rank_compressor_4")
    inputs = op.cases()["packed_and_padded"]
    ids = np.asarray(inputs["segment_ids"])
    ranks, tokens = ids.shape
    values, gates = np.random.default_rng(0).standard_normal((2, 7 + ids.size, inputs["values"].shape[1]), np.float32)
    results = []
    for rank in range(ranks):
        own, preceding = np.s_[7 + rank * tokens : 7 + (rank + 1) * tokens], np.s_[rank * tokens : 7 + rank * tokens]
        share = dict(values=values[own], gates=gates[own], preceding_values=values[preceding], rank=rank)
        results.append(op.golden(**inputs | share | dict(preceding_gates=gates[preceding])))
    owners = dsv4.group_owners(kit.CONFIG, 4, ids)

    want, last_tokens = [], []
    whole = ports.port("compressor_4", Machine(kit.CONFIG))
    for sequence in np.split(np.arange(ids.size), np.flatnonzero(np.diff(ids.ravel())) + 1):
        if ids.ravel()[sequence[0]]:
            weights = dict(ape=np.asarray(inputs["ape"]), weight=np.asarray(inputs["weight"]))
            want.append(whole(values=values[7 + sequence], gates=gates[7 + sequence], **weights))
            last_tokens.extend(sequence[3::4])
    assert owners.rank.tolist() == [token // tokens for token in last_tokens]
    assert dsv4.compare(np.stack(results)[owners.rank, owners.row], np.concatenate(want))
