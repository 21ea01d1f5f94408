"""Private: Pallas Mosaic GPU kernels for Hopper. They take arrays and give arrays, and know nothing of the model.

Each op has a folder, and `mosaic` holds what all of them share. A kernel's file opens with its tiling, the roles of its
warps, and its budget of shared memory and registers. `docs/kernels.md` explains the words that they have in common.
"""
