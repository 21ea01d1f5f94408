"""Runs in torch's own environment, which has no JAX: `torch_side.py VECTOR` prints JSON for test_torch.py."""

import json
import runpy
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.torch
import torch

ours = runpy.run_path(str(Path(__file__).parents[2] / "dsv4_jax/_torch.py"))


def crossing(name):
    """Every value of a narrow float type goes both ways, in a transposed view. Each library decodes it on its own."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    array = np.arange(256**dtype.itemsize).astype(f"uint{8 * dtype.itemsize}").view(dtype).reshape(16, -1).T
    tensor = ours["from_numpy"](array)
    back = ours["to_numpy"](tensor.requires_grad_())
    values = tensor.detach().double().numpy()
    with np.errstate(invalid="ignore"):
        is_same = [np.array_equal(x.astype(np.float64), values, equal_nan=True) for x in (array, back)]
    return dict(types=[str(tensor.dtype), back.dtype.name], is_same=is_same)


def wide(name):
    tensor = ours["from_numpy"](np.array(-3, name))
    back = ours["to_numpy"](tensor)
    return [str(tensor.dtype), tensor.item(), back.dtype.name, back.item()]


fp4 = ours["to_numpy"](torch.tensor([0x21, 0xF7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
vector = safetensors.torch.load_file(sys.argv[1])
narrow = ["bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"]
found = dict(
    narrow={name: crossing(name) for name in narrow},
    wide={name: wide(name) for name in ("float32", "float64", "int8", "int32", "int64")},
    fp4=[fp4.dtype.name, fp4.view(np.uint8).tolist()],
    is_tensor=[ours["is_tensor"](x) for x in (torch.ones(1), torch.nn.Parameter(torch.ones(1)), np.ones(1))],
    vector={name: [str(x.dtype), x.double().abs().max().item()] for name, x in vector.items()},
)
print(json.dumps(found))
