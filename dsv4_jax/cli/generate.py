"""`dsv4 generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import dsv4_jax as dsv4
from dsv4_jax.cli import options
from dsv4_jax.inference.generate import engine_for
from dsv4_jax.inference.request import before, check_length
from dsv4_jax.text.files import read_text

_CHAT: dict[str, Any] = {"rich_help_panel": "Chat"}


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from this UTF-8 file.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=0)] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0)] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from this much of the probability.", min=0, max=1)] = 1.0,
    seed: Annotated[int, typer.Option(help="For sampling.", min=0)] = 0,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be given again.")] = None,
    draft_tokens: Annotated[int, typer.Option(help="Let the MTP layer guess so many ahead.", min=0, max=4)] = 0,
    as_json: options.AsJson = False,
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt as a user's message.", **_CHAT)] = False,
    system: Annotated[str | None, typer.Option(help="The system message.", **_CHAT)] = None,
    think: Annotated[bool, typer.Option("--think", help="Reason first, on standard error.", **_CHAT)] = False,
    checkpoint: options.Checkpoint = None,
    preset: options.Preset = None,
    layers: options.Layers = None,
    numerics: options.Numerics = "release",
    backend: options.Backend = "auto",
    lora: options.Lora = None,
    index_format: options.IndexFormat = None,
    index_topk_freq: options.IndexTopkFreq = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    offload: options.Offload = None,
) -> None:
    """Continue a prompt, and print the new text. The default model is the demo, which writes Python."""
    if prompt is not None and prompt_file is None:
        if checkpoint is None and len(prompt) < 256 and Path(prompt, "config.json").is_file() and prompt:
            raise ValueError(f"{prompt} is a checkpoint, not a prompt: pass it with --model")
    elif prompt is None and prompt_file is not None:
        prompt = read_text(prompt_file)
    else:
        raise ValueError("give a prompt, or --prompt-file, but not both")
    if (system is not None or think) and not chat:
        raise ValueError("--system and --think need --chat")
    how = {"numerics": numerics, "backend": backend, "index_format": index_format, "offload": offload}
    devices = options.mesh_of(mesh, coordinator, processes, process_id)
    model = options.model_of(checkpoint, preset, layers, lora, index_topk_freq, mesh=devices, **how)
    tokenizer = dsv4.Tokenizer(model)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    tokens = tokenizer.encode_chat(messages, thinking=think) if chat else tokenizer.encode(prompt)
    if not tokens:
        raise ValueError("the prompt is empty, and the tokenizer has no start token")
    check_length(
        "the prompt", len(tokens), max_new_tokens, max_position_embeddings=model.config.max_position_embeddings
    )

    engine = engine_for(model, 1, len(tokens) + max_new_tokens, draft_tokens)
    request = engine.submit(tokens, max_new_tokens, temperature, top_p=top_p, seed=seed, stop=stop or ())
    for piece in engine.stream(request):
        print("" if as_json or think else piece, end="", flush=True)
    if request.finish_reason == "nan":
        raise ValueError("the logits are NaN: check the weights")
    result = {"text": request.text, "tokens": request.tokens, "prompt_tokens": len(tokens)}
    result |= {"logprobs": request.logprobs, "finish_reason": request.finish_reason}
    if chat:
        reply = tokenizer.decode_reply(request.tokens, thinking=think)
        result |= {name: before(text, stop or ()) for name, text in reply._asdict().items()}
    if drafted := engine.stats.drafted:
        result["acceptance_rate"] = engine.stats.accepted / drafted
    if think and not as_json:
        print(result["reasoning"], file=sys.stderr)
    print(json.dumps(result) if as_json else result["answer"] if think else "")
    if drafted and not as_json:
        print(f"{engine.stats.accepted} of {drafted} drafts were accepted.", file=sys.stderr)
