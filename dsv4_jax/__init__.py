"""DeepSeek-V4 in JAX. The names in `__all__` are public; every submodule is private."""

from dsv4_jax.analysis.compare import compare
from dsv4_jax.analysis.goldens import goldens
from dsv4_jax.analysis.intermediates import inspect
from dsv4_jax.analysis.model_diff import compare_models
from dsv4_jax.analysis.plots import plot
from dsv4_jax.checkpoint.load import load
from dsv4_jax.checkpoint.names import named_tensors
from dsv4_jax.checkpoint.pack import pack
from dsv4_jax.checkpoint.save import save
from dsv4_jax.config.config import Config
from dsv4_jax.inference.engine import Engine
from dsv4_jax.inference.generate import generate
from dsv4_jax.inference.request import Request
from dsv4_jax.model import Model, explain, init_cache
from dsv4_jax.ops.attention import deterministic
from dsv4_jax.parallel.mesh import make_mesh
from dsv4_jax.quant.named import quantize
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.lora import add_lora, load_lora, merge_lora, save_lora
from dsv4_jax.training.losses.objective import evaluate, loss
from dsv4_jax.training.recipe import Recipe
from dsv4_jax.training.step import TrainState, train_step

__all__ = [
    "Config",
    "Engine",
    "Model",
    "Recipe",
    "Request",
    "Tokenizer",
    "TrainState",
    "add_lora",
    "compare",
    "compare_models",
    "deterministic",
    "evaluate",
    "explain",
    "generate",
    "goldens",
    "init_cache",
    "inspect",
    "load",
    "load_lora",
    "loss",
    "make_mesh",
    "merge_lora",
    "named_tensors",
    "pack",
    "plot",
    "quantize",
    "save",
    "save_lora",
    "train_step",
]
