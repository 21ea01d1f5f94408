import jax
import numpy as np
import safetensors

from dsv4_jax.checkpoint import shards

LAYER_1 = "model-00003-of-00007.safetensors"
MTP = "model-00007-of-00007.safetensors"


def contents(folder):
    """Each tensor's type, shape and bytes, as the safetensors library reads them."""
    return {
        name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
        for file in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(file.read_bytes())
    }


def all_files(folder):
    """The bytes of every file under `folder`, hidden ones too."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_same_weights(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_array_equal(x, y)


def assert_same_model(a, b):
    """The same modules, numerics and arrays, and so the same function. The tokenizers may differ."""
    a, b = jax.tree.map(lambda array: array, (a, b))
    a._files = b._files = None
    assert jax.tree.structure(a) == jax.tree.structure(b)
    assert_same_weights(a, b)


def perturbed(model, seed=0):
    """`model` as after training: no bfloat16 or float32 weight lies on the grid of FP8 any longer."""
    rng = np.random.default_rng(seed)

    def perturb(array):
        if array.dtype.name not in ("float32", "bfloat16"):
            return array
        values = np.asarray(array, np.float32) * (1 + 0.02 * rng.standard_normal(array.shape))
        return jax.device_put(values.astype(array.dtype))

    return jax.tree.map(perturb, model)


def overwrite(file, name, value):
    """Changes the first value of a tensor."""
    with file.open("r+b") as stream:
        stream.seek(shards.read_header(file)[name].offset)
        stream.write(value.tobytes())
