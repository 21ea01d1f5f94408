"""`dsv4 generate`."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import dsv4_jax as dsv4
from dsv4_jax.cli import options
from dsv4_jax.cli.generation.formats import Prompt, PromptFormat, PromptMaker, json_result
from dsv4_jax.inference import short_job
from dsv4_jax.inference.generate import MAX_REQUESTS, engine_for
from dsv4_jax.inference.params import MAX_TOP_LOGPROBS, RequestParams, parse_logit_bias, parse_stop
from dsv4_jax.inference.prompts import MAX_TEXT_BYTES
from dsv4_jax.inference.replies import reply_of
from dsv4_jax.startup import lowered
from dsv4_jax.text.files import read_text

_OUTPUT_COLUMN = "samples"

_sampling_option = functools.partial(typer.Option, rich_help_panel="Sampling")
_json_option = functools.partial(typer.Option, rich_help_panel="More in the JSON")
_batch_option = functools.partial(typer.Option, rich_help_panel="A file of prompts")
_chat_option = functools.partial(typer.Option, rich_help_panel="Chat")


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from a UTF-8 file of up to 16 MiB.")] = None,
    markers: options.Markers = False,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", help="Stop after so many.", min=0)] = 64,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be given again.")] = None,
    draft_tokens: Annotated[int, typer.Option(help=options.DRAFT_TOKENS_HELP, min=0, max=7)] = 0,
    as_json: options.AsJson = False,
    temperature: options.Temperature = 0.0,
    top_p: options.TopP = 1.0,
    top_k: options.TopK = 0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    logit_bias: Annotated[
        list[str] | None,
        _sampling_option(help="Add to a logit, as in 17=2.5 or 90=-inf. May be given again.", metavar="ID=BIAS"),
    ] = None,
    seed: Annotated[int, _sampling_option(help="The same seed gives the same sample.", min=0)] = 0,
    top_logprobs: Annotated[
        int, _json_option(help="So many of the likeliest tokens at each place.", min=0, max=MAX_TOP_LOGPROBS)
    ] = 0,
    prompt_logprobs: Annotated[
        bool, _json_option("--prompt-logprobs", help="The log-probabilities of the prompt's tokens.")
    ] = False,
    sampled_logprobs: Annotated[
        bool, _json_option("--sampled-logprobs", help="Those of the new tokens, as they were sampled.")
    ] = False,
    input_file: Annotated[
        Path | None, _batch_option("--input", help='JSON Lines of up to 1 GiB, each with a "prompt" or "messages".')
    ] = None,
    output_file: Annotated[
        Path | None, _batch_option("--output", "-o", help="Write the results here. Run again, it goes on where it was.")
    ] = None,
    samples: Annotated[int, _batch_option(help="Generate so many for each prompt.", min=1, max=65536)] = 1,
    prompt_column: Annotated[str | None, _batch_option(help="The records' key that holds the prompt.")] = None,
    output_column: Annotated[str, _batch_option(help="The key that the samples get.")] = _OUTPUT_COLUMN,
    max_requests: Annotated[int, _batch_option(help="Run so many samples at a time.", min=1, max=4096)] = MAX_REQUESTS,
    chat: Annotated[bool, _chat_option("--chat", help="Answer the prompt as a user's message.")] = False,
    system: Annotated[str | None, _chat_option(help="The system message.")] = None,
    think: Annotated[
        bool, _chat_option("--think", help="Reason first, on standard error. --stop then applies to the answer.")
    ] = False,
    reasoning_effort: Annotated[str | None, _chat_option(help="With --think: low, high or max.")] = None,
    checkpoint: options.Checkpoint = None,
    revision: options.Revision = None,
    preset: options.Preset = None,
    layers: options.Layers = None,
    settings: options.Set = None,
    numerics: options.Numerics = None,
    backend: options.Backend = options.BackendName.AUTO,
    lora: options.Lora = None,
    index_format: options.IndexFormat = None,
    index_topk_freq: options.IndexTopkFreq = None,
    batch_invariant: options.BatchInvariant = False,
    chat_format: options.ChatFormat = None,
    mesh: options.Mesh = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    offload: options.Offload = None,
    cached_experts: options.CachedExperts = 0,
) -> None:
    """Runs `dsv4 generate`. Each parameter is a flag, and `cli.COMMANDS` has the summary."""
    if markers and chat:
        raise ValueError("--markers is for a prompt that is already formatted, so it does not go with --chat")
    if reasoning_effort is not None and not think:
        raise ValueError("--reasoning-effort needs --think")
    if input_file is None:
        if (system is not None or think) and not chat:
            raise ValueError("--system and --think need --chat")
        if (
            output_file
            or samples > 1
            or prompt_column
            or output_column != _OUTPUT_COLUMN
            or max_requests != MAX_REQUESTS
        ):
            raise ValueError("--output, --samples, --prompt-column, --output-column and --max-requests need --input")
        if (top_logprobs or prompt_logprobs or sampled_logprobs) and not as_json:
            raise ValueError("--top-logprobs, --prompt-logprobs and --sampled-logprobs need --json or --input")
    if [prompt, prompt_file, input_file].count(None) != 2:
        raise ValueError("give a prompt, or --prompt-file, or --input, but only one of them")
    if samples > 1 and not temperature:
        raise ValueError("--samples needs a --temperature above 0, since greedy samples are all the same")
    text = _prompt_text(prompt, prompt_file, checkpoint)
    model_flags = options.ModelFlags(
        checkpoint=checkpoint,
        revision=revision,
        preset=preset,
        layers=layers,
        numerics=numerics,
        backend=backend,
        lora=lora,
        index_format=index_format,
        index_topk_freq=index_topk_freq,
        offload=offload,
        batch_invariant=batch_invariant,
        overrides=options.overrides_of(settings),
    )

    # Loading a released model takes minutes, so all that can be refused without its weights comes first.
    files = model_flags.tokenizer_files()
    tokenizer = dsv4.Tokenizer(files._replace(chat_format=chat_format or files.chat_format))
    params = RequestParams(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        logit_bias=_logit_bias_of(logit_bias or []),
        prompt_logprobs=prompt_logprobs,
        top_logprobs=top_logprobs,
        sampled_logprobs=sampled_logprobs,
        seed=seed,
        stop=parse_stop(stop),
    )
    prompt_format = PromptFormat(
        markers=markers, chat=chat, system=system, think=think, reasoning_effort=reasoning_effort
    )
    maker = PromptMaker(tokenizer, files.config, prompt_format, params.checked_for(files.config))
    make_mesh = functools.partial(options.mesh_of, mesh, coordinator, processes, process_id)
    lowered.enable()

    if input_file is None:
        only_prompt = maker.of_text(text)
        _generate_one(model_flags.load(make_mesh()), only_prompt, tokenizer, draft_tokens, cached_experts, as_json)
        return

    from dsv4_jax.cli.generation import batch  # A short job does not wait for its imports.

    batch_flags = batch.BatchFlags(
        input=input_file,
        output=output_file,
        samples=samples,
        prompt_column=prompt_column,
        output_column=output_column,
        max_requests=max_requests,
        draft_tokens=draft_tokens,
        cached_experts=cached_experts,
    )
    batch.generate_all(batch_flags, maker, make_mesh, model_flags.load)


def _generate_one(
    model: dsv4.Model, prompt: Prompt, tokenizer: dsv4.Tokenizer, draft_tokens: int, cached_experts: int, as_json: bool
) -> None:
    length = len(prompt.tokens) + prompt.params.max_new_tokens
    if short_job.suits(model, len(prompt.tokens), prompt.params, draft_tokens):
        engine = short_job.ShortJobEngine(model, length, cached_experts)
    else:
        engine = engine_for(model, 1, length, draft_tokens, cached_experts=cached_experts)
    request = engine.add_request(prompt.tokens, prompt.params)
    if as_json or prompt.asks_for_reasoning:
        engine.run()
    else:
        for piece in engine.stream(request):
            print(piece, end="", flush=True)
    if request.finish_reason == "nan":
        raise ValueError("the logits are NaN: check the weights")

    stats = engine.stats
    if as_json:
        drafts = {"acceptance_rate": stats.accepted / stats.drafted} if stats.drafted else {}
        print(json.dumps(json_result(request, prompt, tokenizer) | drafts))
        return
    if prompt.asks_for_reasoning:
        reply = reply_of(request, tokenizer)
        print(reply.reasoning, file=sys.stderr)
        print(reply.answer)
    else:
        print()  # Ends the line that was streamed.
    if stats.drafted:
        print(f"{stats.accepted} of {stats.drafted} drafts were accepted.", file=sys.stderr)


def _prompt_text(prompt: str | None, prompt_file: Path | None, checkpoint: str | None) -> str:
    if prompt_file is not None:
        return read_text(prompt_file, MAX_TEXT_BYTES)
    # Unlike `Path.is_file`, this is false for a prompt that is too long to be a path.
    if checkpoint is None and prompt and os.path.isfile(os.path.join(prompt, "config.json")):
        raise ValueError(f"{prompt} is a checkpoint, not a prompt: pass it with --model")
    return prompt or ""


def _logit_bias_of(entries: list[str]) -> dict[int, float]:
    """Parses each `--logit-bias ID=BIAS`."""
    biases = {}
    for entry in entries:
        token, _, bias = entry.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            raise ValueError(f"--logit-bias takes a token id and a number, as in 17=2.5; got {entry!r:.80}") from None
    if len(biases) < len(entries):
        raise ValueError("--logit-bias gives a token twice")
    return parse_logit_bias(biases)
