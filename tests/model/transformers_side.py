"""The half of test_transformers.py that needs torch. It imports nothing of this project, so any environment will do.

    python transformers_side.py WORK

WORK holds checkpoints, each in a folder beside a file of token ids of the same name. The results go to WORK/out.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers


def load_in_float32(folder):
    options = {}
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()


def main(work):
    out = work / "out"
    out.mkdir()
    models = {}
    for file in work.glob("*.npy"):
        model = models[file.stem] = load_in_float32(work / file.stem)
        with torch.no_grad():
            np.save(out / file.name, model(torch.tensor(np.load(file), dtype=torch.int64)).logits.numpy())

    # A model that it has dequantized, transformers can write only under its own names.
    models["packed"].save_pretrained(out / "own_names", save_original_format=False, max_shard_size="5MB")
    models["unpacked"].save_pretrained(out / "mapped_back")
    load_in_float32(out / "own_names").save_pretrained(out / "saved_twice")

    tokenizer = transformers.AutoTokenizer.from_pretrained(work / "demo")
    result = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    result["ids"] = tokenizer(json.loads((work / "texts.json").read_text()), padding=True)["input_ids"]
    (out / "tokenizer.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
