"""Has JAX keep its compiled programs in our store, unless the user has set up JAX's own cache.

JAX makes the keys. They cover the program with its kernels, the compiler's version and flags, and the device.

Setting `jax_compilation_cache_dir` would be simpler, but JAX's own folder is written in place and never mends a damaged
entry, and it warns at every program if it is full or read-only.
"""

import functools
import os
from typing import Any

import jax
from jax._src import compilation_cache

from dsv4_jax.startup.store import active_store, configured_bytes

_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_MIN_COMPILE_SECONDS = 0.05
"""JAX's default of a second would leave out most of the programs of a model that runs outside `jit`."""


@functools.cache
def cache_by_default() -> None:
    """Gives JAX our store wherever it has no cache of its own. The user may still set that up later."""
    configured_bytes()  # A bad setting raises here, and not inside JAX.
    jaxs_own = compilation_cache._get_cache

    def get_cache(backend: Any) -> Any:
        # `dsv4 plan --compile` compiles for GPUs that are not there, and JAX cannot load such a program again.
        ours = None if backend.runtime_type == "compile_only_runtime" else active_store()
        return jaxs_own(backend) or ours

    compilation_cache._get_cache = get_cache
    if active_store() is not None and _THRESHOLD.upper() not in os.environ:
        jax.config.update(_THRESHOLD, min(jax.config.values[_THRESHOLD], _MIN_COMPILE_SECONDS))
