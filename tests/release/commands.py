"""What `make.py` gave to release c3ad0ec, and the tests give to today's code. Paths are relative to `stored/`."""

from pathlib import Path
from unittest import mock

import jax

STORED = Path(__file__).resolve().parent / "stored"
STEPS = 24
HALFWAY = 12
OPTIONS = (
    *("--length", "32", "--batch", "2", "--steps", str(STEPS), "--learning-rate", "0.01", "--no-remat"),
    *("--validation", "0.1", "--validate-every", str(HALFWAY), "--save-every", str(HALFWAY)),
)
RUNS = {
    # That release excluded nothing by "drafts/", so its run was trained on that folder too.
    "scratch": ("train", "data", "--exclude", "drafts/", "--config", "config.json", *OPTIONS),
    "lora": ("train", "story.txt", "--model", "base", "--mode", "lora", "--rank", "2", *OPTIONS),
    # On that release's mesh, each device along this axis held all experts.
    "mesh": ("train", "story.txt", "--config", "config.json", "--mesh", "context=2", *OPTIONS),
}
PROMPT = "The tide came in, and 3 and 3"

_KERNELS = [("sparse_attention", 0, 40), ("gemm_fusion", 30, 20), ("loop_add", 70, 5), ("sparse_attention", 80, 10)]


def made_up_trace():
    """Makes JAX's profiler read four kernels on a GPU. Each has a name, a start and a length in microseconds."""
    events = ""
    names = ""
    for number, (name, start, length) in enumerate(_KERNELS, 1):
        events += f"events {{ metadata_id: {number} offset_ps: {start * 10**6} duration_ps: {length * 10**6} }} "
        names += f'event_metadata {{ key: {number} value {{ id: {number} name: "{name}" }} }} '
    plane = f'planes {{ name: "/device:GPU:0" lines {{ name: "Stream #1" {events} }} {names} }}'
    trace = jax.profiler.ProfileData.from_text_proto(plane)
    return mock.patch.object(jax.profiler, "ProfileData", mock.Mock(from_file=lambda _: trace))
