"""Tells other libraries which tokens begin, end and pad a text, for a tokenizer that does not say."""

import json
from collections.abc import Mapping

import tokenizers
from tokenizers import processors

from dsv4_jax.config.config import Config


def with_tokenizer_config(files: Mapping[str, bytes], config: Config) -> dict[str, bytes]:
    """A model's small files, with all that transformers' `AutoTokenizer` needs to give the ids that ours gives.

    A tokenizer that came with a tokenizer_config.json, as the releases' does, stays as it is. One that was learnt here
    has none, since our `Tokenizer` finds the special tokens in the model's config.
    """
    if "tokenizer.json" not in files or "tokenizer_config.json" in files:
        return dict(files)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
    except Exception:  # The library raises no narrower type. The weights must still be saved, and the file as it is.
        return dict(files)
    special = {id: token.content for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.max_position_embeddings,
        "clean_up_tokenization_spaces": False,
    }
    if ends := [special[id] for id in config._stop_tokens if id in special]:
        settings["eos_token"] = ends[0]
        settings["pad_token"] = ends[0]
    if config.bos_token_id in special:
        settings["bos_token"] = special[config.bos_token_id]
        _add_start_token(tokenizer, special[config.bos_token_id], config.bos_token_id)
    return {
        **files,
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings, indent=2, ensure_ascii=False).encode() + b"\n",
    }


def _add_start_token(tokenizer: tokenizers.Tokenizer, token: str, id: int) -> None:
    """Has `tokenizer` begin each text with the start token. transformers 5 ignores `add_bos_token` in the settings."""
    if tokenizer.encode("").ids[:1] == [id]:
        return
    start = processors.TemplateProcessing(single=[token, "$A"], pair=[token, "$A", "$B"], special_tokens=[(token, id)])
    existing = tokenizer.post_processor
    tokenizer.post_processor = start if existing is None else processors.Sequence([existing, start])
