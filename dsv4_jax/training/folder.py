"""The folder of a run: its settings, its log, and the Orbax checkpoints from which it resumes."""

import contextlib
import dataclasses
import fcntl
import json
import math
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from dsv4_jax import _checks
from dsv4_jax.checkpoint.atomic import replacing
from dsv4_jax.parallel import processes
from dsv4_jax.training import parameters
from dsv4_jax.training.step import TrainState, biases

_VERSION = 1


def _stored(state: TrainState) -> dict[str, Any]:
    """All that training changes, in plain dictionaries and under names that do not depend on optax's classes."""
    frozen, moments = parameters.values(state.model, object), {}
    for path, value in jax.tree.leaves_with_path(state._optimizers):
        moments[_moment(path)] = value
    own = {name: frozen[name] for name in biases(state.model)}
    return {"step": state.step, "masters": state._masters, "moments": moments, "biases": own}


def _moment(path: Any) -> str:
    """As in "rest.mu.head.weight": the part, then trace, mu, nu or count, and any parameter."""
    keys = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    return ".".join([keys[0], *(keys[-1:] if keys[-1] == "count" else keys[-2:])])


class RunFolder:
    """Use it in a `with`, which keeps other runs out. All processes of a mesh must see the same folder."""

    def __init__(self, path: Path, settings: dict[str, Any], mesh: jax.sharding.Mesh | None = None) -> None:
        self.path, self.log_file, self._writer = path, path / "log.jsonl", processes.is_writer(mesh)
        with contextlib.ExitStack() as stack:
            with processes.writing(mesh) as here:
                if here:
                    self._claim(json.loads(json.dumps(settings)), stack)
            options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
            self._manager = ocp.CheckpointManager((path / "checkpoints").resolve(), options=options)
            stack.callback(self._manager.close)
            self._open = stack.pop_all()

    def _claim(self, settings: dict[str, Any], stack: contextlib.ExitStack) -> None:
        path, record = self.path, self.path / "run.json"
        if not record.exists() and path.exists() and any(not p.name.startswith(".") for p in path.iterdir()):
            raise ValueError(f"{path} holds other files and no run: give --out a new or empty folder")
        path.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(stack.enter_context((path / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is using {path}") from None
        if record.exists():
            self._check(_checks.json_object(record), settings)
        with replacing(record) as new:
            new.write_text(json.dumps({"format": _VERSION, "settings": settings}, indent=2) + "\n")

    def _check(self, record: dict[str, Any], settings: dict[str, Any]) -> None:
        """A run that never saved, such as one that did not fit, binds no one."""
        if record.get("format") != _VERSION:
            raise ValueError(f"{self.path / 'run.json'} has format {record.get('format')}: upgrade dsv4-jax")
        if any(entry.name.isdigit() for entry in self.path.glob("checkpoints/*")):
            for name, old in record["settings"].items():
                if old != settings.get(name):
                    change = f"other {name}" if len(str(old)) > 40 else f"{name} = {old}, not {settings.get(name)}"
                    raise ValueError(f"the run in {self.path} was started with {change}: give --out a new folder")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._open.close()

    def resume(self, state: TrainState) -> TrainState:
        """The latest checkpoint, if there is one, in place of `state`, whose optimizer is given up for it."""
        step = self._manager.latest_step() or 0
        if self._writer:
            self._cut_log(step)
        if not step:
            return state
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, _stored(state))
        for array in jax.tree.leaves((state._masters, state._optimizers)):
            array.delete()
        stored: Any = self._manager.restore(step, args=ocp.args.StandardRestore(shapes))  # pyright: ignore[reportCallIssue]
        # The step donates its state, so the model may not share an array with the masters.
        model = parameters.replaced(state.model, jax.tree.map(jnp.copy, stored["masters"]) | stored["biases"])
        optimizers = jax.tree.map_with_path(lambda path, _: stored["moments"][_moment(path)], state._optimizers)
        return dataclasses.replace(
            state, model=model, step=stored["step"], _masters=stored["masters"], _optimizers=optimizers
        )

    def _cut_log(self, step: int) -> None:
        lines = self.log_file.read_text().split("\n")[:-1] if self.log_file.exists() else []  # Whole ones.
        kept = [line for line in lines if (entry := json.loads(line))["step"] <= step and entry["kind"] != "result"]
        with replacing(self.log_file) as new:
            new.write_text("".join(line + "\n" for line in kept))

    def save(self, state: TrainState) -> None:
        """Waits for the write, as the next step overwrites the arrays."""
        self._manager.save(int(state.step), args=ocp.args.StandardSave(_stored(state)))  # pyright: ignore[reportCallIssue]
        self._manager.wait_until_finished()

    def log(self, kind: str, step: int, values: dict[str, Any]) -> None:
        """What is not finite is null."""
        values = jax.tree.map(lambda x: x if not isinstance(x, float) or math.isfinite(x) else None, values)
        if self._writer:
            with self.log_file.open("a") as stream:
                stream.write(json.dumps({"kind": kind, "step": step, **values}) + "\n")
