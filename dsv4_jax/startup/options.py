"""Options of XLA with which our own programs are compiled. They only affect a GPU."""

from typing import Any

CUBLAS_FIRST_CHOICE: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}
"""For each product XLA would compile and time dozens of kernels. With many tokens, cuBLAS's first choice is as fast."""

# `copy_fusion` makes the zeros that all layers' gradients start from in one kernel, and they then wait for their layer:
# 29 GB for a million tokens of Flash on 32 GPUs. The time of `multi_output_fusion` grows far faster than the depth.
FOR_TRAINING = CUBLAS_FIRST_CHOICE | {"xla_disable_hlo_passes": "copy_fusion,multi_output_fusion"}
"""For a whole training step."""
