"""Writes `stored/` with release c3ad0ec. README.md says how to run it."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import numpy as np

import dsv4_jax as dsv4
from dsv4_jax.bench import profile

STORED = commands.STORED
DSV4 = [sys.executable, "-m", "dsv4_jax"]
CONFIG = {
    "vocab_size": 288,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "compress_ratios": [0, 4],
    "num_attention_heads": 2,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 16,
    "o_groups": 1,
    "o_lora_rank": 16,
    "sliding_window": 8,
    "index_n_heads": 2,
    "index_head_dim": 32,
    "index_topk": 3,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "hc_mult": 2,
}


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chat(n):
    return [
        {"role": "system", "content": "Add."},
        {"role": "user", "content": f"{n}+1"},
        {"role": "assistant", "content": "No", "weight": 0},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": str(n + 1), "reasoning_content": "Hm" if n % 2 else None},
    ]


def write_inputs():
    sums = [{"prompt": f"{n} and {n} are", "completion": f" {2 * n}, of course."} for n in range(12)]
    texts = {
        "config.json": json.dumps(CONFIG, indent=2) + "\n",
        "story.txt": "".join(f"On day {n} the boat went out. " for n in range(40)) + "\n",
        "data/tides.txt": "".join(f"The tide came in at {n}, and went out.\n" for n in range(30)),
        "data/NOTICE": "Made up for a test.\n",
        "data/drafts/old.txt": "The tide stayed out.\n",
        "data/sums.jsonl": json_lines([*sums, {"text": "So it goes."}, {"prompt": "0", "completion": ""}]),
        "data/sums.jsonl.bak": json_lines(sums[:2]),
        "data/chats.jsonl": json_lines({"messages": chat(n)} for n in range(4)),
    }
    for name, text in texts.items():
        (STORED / name).parent.mkdir(parents=True, exist_ok=True)
        (STORED / name).write_text(text)


def kill_halfway(name):
    with subprocess.Popen([*DSV4, *commands.RUNS[name], "-o", name], cwd=STORED) as process:
        while process.poll() is None and not (STORED / name / "checkpoints" / str(commands.HALFWAY)).exists():
            time.sleep(0.001)
        process.kill()
    assert [entry.name for entry in (STORED / name / "checkpoints").iterdir()] == [str(commands.HALFWAY)]


def resume_a_copy(name, copy):
    """The cross-entropies that the resumed run logs, by kind."""
    shutil.copytree(STORED / name, copy)
    subprocess.run([*DSV4, *commands.RUNS[name], "-o", copy], cwd=STORED, check=True)
    losses = {}
    for line in (copy / "log.jsonl").read_text().splitlines():
        entry = json.loads(line)
        losses.setdefault(entry["kind"], []).append(entry["cross_entropy"])
    return losses


def main(work):
    shutil.rmtree(STORED, ignore_errors=True)
    write_inputs()
    expected = {}

    kill_halfway("scratch")
    expected["scratch"] = resume_a_copy("scratch", work / "scratch")
    shutil.copytree(work / "scratch/model", STORED / "base")

    kill_halfway("mesh")
    expected["mesh"] = resume_a_copy("mesh", work / "mesh")

    kill_halfway("lora")
    expected["lora"] = resume_a_copy("lora", work / "lora")
    shutil.copy(work / "lora/adapters.safetensors", STORED)
    for file in [STORED / "lora/run.json", *STORED.rglob("commit_success.txt")]:
        file.write_text(file.read_text().replace(str(STORED), "STORED"))
    (STORED / "losses.json").write_text(json.dumps(expected, indent=2) + "\n")

    adapted = dsv4.load_lora(dsv4.load(STORED / "base", "exact"), STORED / "adapters.safetensors")
    tokens = np.array([dsv4.Tokenizer(adapted).encode(commands.PROMPT)])
    np.savez(STORED / "adapted.npz", tokens=tokens, logits=adapted(tokens)[0, -4:])

    with commands.made_up_trace():
        profile.write(work, "profile", lambda: None)
    shutil.copy(work / "profile.json", STORED)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
