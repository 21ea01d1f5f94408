"""The half of test_transformers.py that needs torch. It imports nothing of this project, so any environment will do.

    python transformers_side.py WORK

WORK holds checkpoints, each in a folder beside a file of token ids of the same name, and in adapters/ some
folders for PEFT. The results go to WORK/out.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def load_in_float32(folder):
    options = {}
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).float()


def run_peft(work, base):
    """Runs our adapters on `base`, and makes and runs some of its own."""
    tokens = torch.tensor(np.load(work / "packed.npy"), dtype=torch.int64)

    def save_logits(name, model):
        with torch.no_grad():
            np.save(work / "out" / name, model.eval()(tokens).logits.numpy())

    def with_our(name):
        return peft.PeftModel.from_pretrained(copy.deepcopy(base), work / "adapters" / name)

    save_logits("peft_ungrouped", with_our("ungrouped"))
    save_logits("peft_all", with_our("all").merge_and_unload())

    linears = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "weights_proj", "gate_proj", "up_proj"]
    linears.append("shared_experts.down_proj")
    patterns = {"rank_pattern": {"q_b_proj": 4}, "alpha_pattern": {r"layers\.1\..*kv_proj": 1}, "use_rslora": True}
    for name, options in {"plain": {}, "patterns": patterns, "dora": {"use_dora": True}}.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=linears, lora_dropout=0.1, **options)
        model = peft.get_peft_model(copy.deepcopy(base), config)
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(work / "out" / f"from_peft_{name}")
        if name != "dora":
            save_logits(f"from_peft_{name}", model)


def main(work):
    out = work / "out"
    out.mkdir()
    models = {}
    for file in work.glob("*.npy"):
        model = models[file.stem] = load_in_float32(work / file.stem)
        with torch.no_grad():
            np.save(out / file.name, model(torch.tensor(np.load(file), dtype=torch.int64)).logits.numpy())

    run_peft(work, models["packed"])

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
