"""A call or a command line that worked with the release still works. Additions pass."""

import ast
import enum
import functools
import inspect
from inspect import Parameter
from pathlib import Path

import jax
import numpy as np
import pytest
import typer

import dsv4_jax as dsv4
from dsv4_jax.cli import make_app

LINES = [
    line
    for line in Path(__file__).with_name("public_surface.txt").read_text().splitlines()
    if line and not line.startswith("#")
]
NAMES = [line for line in LINES if not line.startswith("dsv4 ")]
FLAGS = [line for line in LINES if line.startswith("dsv4 ")]

# The defaults that were changed on purpose. The changelog has the upgrade step of each.
CHANGED_DEFAULTS = {
    # The numerics that the checkpoint records, and else "release".
    ("dsv4.load", "numerics"): None,
    ("dsv4 generate", "--numerics"): None,
    ("dsv4 score", "--numerics"): None,
}


@pytest.fixture(scope="module")
def roots():
    """What the first word of a name stands for."""
    model = dsv4.load("demo", layers=2)
    engine = dsv4.Engine(model, max_requests=1, max_len=128)
    op = dsv4.goldens(model.config)["norm"]
    report = op.check(op.golden, cases=["random"])
    return {
        "dsv4": dsv4,
        "config": model.config,
        "model": model,
        "layer": model.layers[1],
        "cache": jax.eval_shape(lambda: dsv4.init_cache(model, 1, 128)),
        "tokenizer": dsv4.Tokenizer(model),
        "engine": engine,
        "request": engine.submit([5, 9], 1),
        "recipe": dsv4.Recipe(),
        "state": jax.eval_shape(dsv4.TrainState.create, model),
        "op": op,
        "report": report,
        "case": report.cases["random"],
        "output": report.cases["random"].outputs["y"],
        "comparison": dsv4.compare(1.0, 1.0),
        "packed": dsv4.quantize(np.ones(32, np.float32), "mxfp4"),
    }


def parse_signature(parameters):
    """From text such as "(a, b=1)"."""
    return inspect.signature(eval(f"lambda {parameters[1:-1]}: None"))


def default_is_kept(owner, name, old, new):
    if isinstance(new, enum.Enum):
        new = new.value
    return new == old or new == CHANGED_DEFAULTS.get((owner, name), old)


def broken_calls(owner, old, new):
    """How a call that the signature `old` took may fail, or do something else, with `new`."""
    faults = []
    positional = [p for p in new.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    matched = set()
    for place, was in enumerate(old.parameters.values()):
        if was.kind == Parameter.VAR_KEYWORD:
            if not any(p.kind == Parameter.VAR_KEYWORD for p in new.parameters.values()):
                faults.append(f"**{was.name} is gone")
            continue
        at_its_place = positional[place] if place < len(positional) else None
        now = at_its_place if was.kind == Parameter.POSITIONAL_ONLY else new.parameters.get(was.name)
        if now is None:
            faults.append(f"{was.name} is gone")
            continue
        matched.add(now.name)
        if was.kind == Parameter.POSITIONAL_OR_KEYWORD and now is not at_its_place:
            faults.append(f"{was.name} has moved")
        if was.kind != Parameter.POSITIONAL_ONLY and now.kind == Parameter.POSITIONAL_ONLY:
            faults.append(f"{was.name} can no longer be given by name")
        if was.default is not Parameter.empty and not default_is_kept(owner, was.name, was.default, now.default):
            faults.append(f"{was.name} has another default")
    for now in new.parameters.values():
        is_required = now.default is Parameter.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if is_required and now.name not in matched:
            faults.append(f"{now.name} is new and required")
    return faults


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0])
def test_a_name_is_there_and_takes_the_calls_that_it_took(roots, line):
    name, bracket, parameters = line.partition("(")
    root, *path = name.split(".")
    found = functools.reduce(getattr, path, roots[root])
    if root == "dsv4":
        assert path[0] in dsv4.__all__
    if bracket:
        signature = inspect.signature(found)
        if inspect.isclass(found):  # Flax's metaclass hides a module's signature.
            signature = inspect.signature(functools.partial(found.__init__, None))
        assert broken_calls(name, parse_signature(bracket + parameters), signature) == []


@functools.cache
def commands():
    return typer.main.get_command(make_app()).commands


def broken_flag(line):
    """How a line such as "dsv4 train --out -o VALUE" or "dsv4 score FILE" no longer holds, or None."""
    usage, has_default, default = line.partition(" = ")
    _, command, *words = usage.removesuffix("...").split()
    found_command = commands()[command]
    if hasattr(found_command, "commands"):
        found_command = found_command.commands[words.pop(0)]
    parameters = found_command.params
    if words[0].startswith("-"):
        spellings = set(words) - {"VALUE"}
        found = [p for p in parameters if spellings <= {*p.opts, *p.secondary_opts}]
    else:
        found = [p for p in parameters if p.param_type_name == "argument"]
    if not found:
        return "it is gone"
    now = found[0]
    if words[0].startswith("-") and now.is_flag == ("VALUE" in words):
        return "it has gained or lost its value"
    if usage.endswith("...") and not (now.multiple or now.nargs == -1):
        return "it can no longer be repeated"
    if has_default and now.required:
        return "it is now required"
    if has_default and not default_is_kept(f"dsv4 {command}", words[0], ast.literal_eval(default), now.default):
        return "it has another default"
    return None


def test_the_commands_take_the_flags_that_they_took():
    assert {line: fault for line in FLAGS if (fault := broken_flag(line))} == {}


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        ("(a, b=1, d=3, *, c=2, e=4)", []),
        ("(a=0, b=1, c=2)", []),
        ("(a, *, c=2)", ["b is gone"]),
        ("(a, d=3, b=1, *, c=2)", ["b has moved"]),
        ("(a, *, b=1, c=2)", ["b has moved"]),
        ("(a, /, b=1, *, c=2)", ["a can no longer be given by name"]),
        ("(a, b=1, *, c=5)", ["c has another default"]),
        ("(a, b=1, *, c=2, d)", ["d is new and required"]),
    ],
)
def test_the_check_of_signatures_finds_each_kind_of_break(new, faults):
    assert broken_calls("f", parse_signature("(a, b=1, *, c=2)"), parse_signature(new)) == faults


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("dsv4 plan --batch -b VALUE = 1", "it is gone"),
        ("dsv4 vectors check --prompt VALUE = None", "it is gone"),
        ("dsv4 plan JOB = None", "it is gone"),
        ("dsv4 plan --batch = 1", "it has gained or lost its value"),
        ("dsv4 plan --batch VALUE... = 1", "it can no longer be repeated"),
        ("dsv4 plan --batch VALUE = 2", "it has another default"),
        ("dsv4 train --out VALUE = None", "it is now required"),
    ],
)
def test_the_check_of_flags_finds_each_kind_of_break(line, fault):
    assert broken_flag(line) == fault
