"""Real torch tensors go in and out of the package with their true types.

All that touches a tensor is `dsv4_jax/_torch.py`, which the first tests run in torch's own environment. The others run
whole ports, and need a torch that this version of Python can import.
"""

import importlib
import json
import os
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax import _torch
from dsv4_jax.analysis.vectors import files
from dsv4_jax.analysis.vectors.write import NamedCase, write_vectors
from tests.analysis import kit
from tests.analysis.ports.mistakes import FNUZ_KEYS

# In torch's own environment.


@pytest.fixture(scope="module")
def found(torch_python, tmp_path_factory):
    """What torch_side.py prints, given a vector of a linear whose weights are 1.75 and whose inputs are 3."""
    inputs = dict(x=np.full((1, 128), 3.0), weight=dsv4.quantize(np.full((128, 128), 1.75), "fp8_weights"))
    settings = files.Settings(kit.CONFIG, "release", None, before_rounding=False)
    (file,) = write_vectors(tmp_path_factory.mktemp("torch"), settings, [NamedCase("linear", "flat", inputs)], False)
    return json.loads(subprocess.check_output([torch_python, Path(__file__).with_name("torch_side.py"), file]))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_every_value_of_a_narrow_type_crosses_both_ways(found, name):
    assert found["narrow"][name] == dict(types=[f"torch.{name}", name], is_same=[True, True])


@pytest.mark.parametrize("name", ["float32", "float64", "int8", "int32", "int64"])
def test_a_scalar_of_a_plain_type_crosses_both_ways(found, name):
    assert found["wide"][name] == [f"torch.{name}", -3, name, -3]


def test_pairs_of_fp4_codes_come_as_bytes(found):
    assert found["fp4"] == ["int8", [0x21, 0xF7]]


def test_tensors_and_parameters_are_told_from_arrays(found):
    assert found["is_tensor"] == [True, True, False]


def test_safetensors_reads_a_vector_into_torch(found):
    assert found["vector"] == {
        "inputs.x": ["torch.bfloat16", 3],
        "inputs.weight.codes": ["torch.float8_e4m3fn", 448],
        "inputs.weight.scales": ["torch.float8_e8m0fnu", 1.75 / 448],
        "outputs.y": ["torch.bfloat16", 128 * 3 * 1.75],
    }


# In this process.


def test_asking_for_tensors_without_torch_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    op = kit.op_of("norm")
    with pytest.raises(ValueError, match="needs torch, which is not installed"):
        op.check(op.golden, arrays="torch")


def test_every_array_of_a_port_in_torch_goes_through_those_conversions(monkeypatch):
    """The stand-in for a tensor is no array, so nothing else can read it."""
    monkeypatch.setattr(_torch, "from_numpy", lambda array: types.SimpleNamespace(hidden=array))
    monkeypatch.setattr(_torch, "is_tensor", lambda value: isinstance(value, types.SimpleNamespace))
    monkeypatch.setattr(_torch, "to_numpy", lambda tensor: tensor.hidden)
    op = kit.op_of("linear")

    def port(x, weight):
        assert all(map(_torch.is_tensor, (x, weight.codes, weight.scales, weight.dequantize())))
        return _torch.from_numpy(np.asarray(op.golden(x=x, weight=weight)))

    assert op.check(port, arrays="torch")


@pytest.fixture
def torch(monkeypatch):
    """torch, from the environment of the Python that DSV4_TEST_TORCH_PYTHON names, or else from this one's."""
    python = os.environ.get("DSV4_TEST_TORCH_PYTHON")
    if not python:
        return pytest.importorskip("torch", reason="needs torch, here or in DSV4_TEST_TORCH_PYTHON")
    question = "import sysconfig; print(sysconfig.get_python_version(), sysconfig.get_path('platlib'))"
    version, packages = subprocess.check_output([python, "-c", question], text=True).strip().split(maxsplit=1)
    if version != sysconfig.get_python_version():
        pytest.skip(f"DSV4_TEST_TORCH_PYTHON is Python {version}, whose torch this Python cannot import")
    monkeypatch.setattr(sys, "path", [*sys.path, packages])  # Last, so that every other package stays the project's.
    return importlib.import_module("torch")


def test_tensors_are_taken_as_arrays(torch):
    def as_tensor(x):
        return torch.tensor(x).bfloat16().requires_grad_()

    x = np.eye(1, 16, dtype=np.float32) * 6
    np.testing.assert_array_equal(dsv4.quantize(as_tensor(x), "mxfp4").dequantize(), x)
    assert dsv4.compare(as_tensor(x), x) and not dsv4.compare(x, as_tensor(2 * x))
    np.testing.assert_array_equal(kit.op_of("hadamard").golden(x=as_tensor(x)), np.full((1, 16), 1.5))


@pytest.mark.parametrize(
    ("format", "code_type", "values"),
    [
        ("fp8", "float8_e4m3fn", [0.5, -224]),
        ("fnuz", "float8_e4m3fnuz", [0.25, -112]),
        ("mxfp4", "float4_e2m1fn_x2", [0, 0.75, -2, -3]),
    ],
)
def test_from_codes_takes_torchs_own_types(torch, format, code_type, values):
    codes = torch.tensor([0x38, 0xFE], dtype=torch.uint8).view(getattr(torch, code_type))
    scales = torch.tensor([0.5]).to(torch.float8_e8m0fnu)
    assert dsv4.from_codes(codes, scales, format).dequantize().tolist() == values


def test_attention_in_torch_agrees_and_without_its_sink_differs(torch):
    def attention(q, rows, indices, sink):
        assert (q.dtype, indices.dtype, sink.dtype) == (torch.bfloat16, torch.int32, torch.float32)
        seen = rows.requires_grad_()[indices]
        logits = q.float() @ seen.float().mT * q.shape[2] ** -0.5
        logits = logits.masked_fill(indices[:, None] < 0, -torch.inf)
        lse = torch.logaddexp(logits.logsumexp(dim=2), sink)
        return (logits - lse[..., None]).exp().bfloat16() @ seen, lse

    op = kit.op_of("attention")
    assert op.check(attention, arrays="torch")
    report = op.check(lambda sink, **others: attention(sink=sink - 1e4, **others), arrays="torch")
    assert "random: out is off at" in repr(report)


def test_a_linear_in_torch_gets_fp8_codes_and_with_one_scale_a_row_differs(torch):
    def linear(x, weight):
        assert (weight.codes.dtype, weight.scales.dtype) == (torch.float8_e4m3fn, torch.uint8)
        blocks = x.float().unflatten(-1, (-1, 128))
        scales = (blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-4).double() / 448).log2().ceil().exp2().float()
        rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
        weight_scales = weight.scales.view(torch.float8_e8m0fnu).float().kron(torch.ones(128, 128))
        return (rounded.flatten(-2) @ (weight.codes.float() * weight_scales).T).bfloat16()

    def with_the_first_scale(x, weight):
        weight.scales[:, 1:] = weight.scales[:, :1]
        return linear(x, weight)

    op = kit.op_of("linear")
    assert "random: y is off at" in repr(op.check(with_the_first_scale, arrays="torch"))
    assert op.check(linear, arrays="torch")  # The port before it wrote into a copy.


def test_a_port_in_torch_may_write_its_packed_state_in_place(torch):
    op = kit.op_of("paged_index_compressor", FNUZ_KEYS)

    def port(**inputs):
        pages = inputs["pages"]
        assert pages.codes.dtype == torch.float8_e4m3fnuz
        ring, new_pages = op.golden(**inputs)
        inputs["ring"].copy_(torch.tensor(np.asarray(ring)))
        pages.codes.copy_(torch.tensor(np.asarray(new_pages.codes, np.float32)))
        pages.scales.copy_(torch.tensor(np.asarray(new_pages.scales)))
        return inputs["ring"], pages

    assert op.check(port, arrays="torch")
    report = op.check(lambda ring, pages, **_: (ring, pages.dequantize()), arrays="torch")
    assert "decode: pages is off at" in repr(report)
