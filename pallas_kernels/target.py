"""What the kernels run on. Importing this does not import Mosaic."""

from typing import Any

import jax

SMS = 132
"""Multiprocessors of an H100 SXM or an H200. Persistent kernels start one block for each."""

interpreter = jax.make_user_context(False)
"""While true, kernels trace the plain twins of their PTX, which the CPU interpreter can run."""


def interpreting() -> bool:
    return interpreter.value


def is_hopper(device: Any) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"


def multiprocessors() -> int:
    if interpreting():
        return 2
    device = jax.local_devices()[0]
    return device.core_count if is_hopper(device) else SMS
