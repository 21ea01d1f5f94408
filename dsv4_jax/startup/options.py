"""Options of XLA that shorten the compilation of our own programs."""

from typing import Any

CUBLAS_FIRST_CHOICE: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}
"""For each product XLA would compile and time dozens of kernels. With many tokens, cuBLAS's first choice is as fast."""
