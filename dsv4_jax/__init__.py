"""DeepSeek-V4 in JAX. The names in `__all__` are public; every submodule is private."""

from dsv4_jax.checkpoint.load import load
from dsv4_jax.checkpoint.names import named_tensors
from dsv4_jax.checkpoint.save import save
from dsv4_jax.config import Config
from dsv4_jax.inference.generate import generate
from dsv4_jax.model.model import Model, explain, init_cache
from dsv4_jax.text.tokenizer import Tokenizer

__all__ = [
    "Config",
    "Model",
    "Tokenizer",
    "explain",
    "generate",
    "init_cache",
    "load",
    "named_tensors",
    "save",
]
