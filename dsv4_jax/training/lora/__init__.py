"""LoRA: small trained matrices beside frozen weights.

adapt.py adds and merges them, where globs.py says. store.py saves and loads them, in the format of dsv4_format.py or
of peft_format.py.
"""

from dsv4_jax.training.lora.adapt import LoraOptions, add_lora, merge_lora
from dsv4_jax.training.lora.store import FILE_IN_RUN_FOLDER, load_lora, save_lora

__all__ = ["FILE_IN_RUN_FOLDER", "LoraOptions", "add_lora", "load_lora", "merge_lora", "save_lora"]
