"""Moves arrays between torch and NumPy with their true types. The package works without torch, and never needs it.

torch exchanges neither bfloat16 nor FP8 with NumPy, so their bits go across as integers. Those types have the same
names in `ml_dtypes`. This file imports nothing else of ours, so that the tests can run it in torch's own environment.
"""

import importlib
import sys
from typing import Any

import ml_dtypes
import numpy as np


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor of torch's."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(tensor: Any) -> np.ndarray:
    """Returns a tensor's values on the host. Pairs of FP4 codes come as their bytes, as in DeepSeek's checkpoints."""
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        return tensor.view(torch.int8).numpy()
    if not hasattr(ml_dtypes, name):
        return tensor.numpy()
    bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.numpy().view(getattr(ml_dtypes, name))


def from_numpy(array: np.ndarray) -> Any:
    """Returns a tensor that shares the array's memory."""
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ValueError('arrays="torch" needs torch, which is not installed') from None
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))
