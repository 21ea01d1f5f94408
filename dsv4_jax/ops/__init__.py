"""Private: a file an op, in plain functions of arrays.

Each file opens with the op's equation, and then has the same parts in the same order:

1. `golden`, the specification in `jax.numpy`, which runs anywhere.
2. `unsupported_reason`, the dispatch rule, which says why the kernel cannot take some shapes or types.
3. `kernel`, which hands the arguments to `pallas_kernels`. Its imports are local, as importing Mosaic takes time.
4. The kernel's VJP, unless it is that of the golden.
5. The function that layers call, which takes a `backend` and lets `dispatch.run` choose.
"""

__all__: list[str] = []
