"""Going on from a run: with more steps in its own folder, or as the base of a new run."""

import dataclasses
import shutil
from pathlib import Path

from dsv4_jax.checkpoint import atomic, files
from dsv4_jax.training import lora
from dsv4_jax.training.recipe import Recipe

MODEL = "model"
RESULTS = (MODEL, lora.FILE_IN_RUN_FOLDER)
"""What a run exports at its end. A folder holds these only while they are those of its last step."""


def describe_schedule(recipe: Recipe, old_steps: int, steps_done: int) -> str:
    """What becomes of the learning rate when a run of `old_steps` goes on by `recipe`, which has more."""
    old_rate = float(dataclasses.replace(recipe, steps=old_steps).rate(steps_done - 1))
    new_rate = float(recipe.rate(steps_done))
    last_rate = float(recipe.rate(recipe.steps - 1))
    first_falling = max(recipe.steps - round(recipe.decay * recipe.steps), steps_done) + 1
    if first_falling <= recipe.steps:
        end = f"falls from step {first_falling} on, to {last_rate:.3g}"
    else:
        end = f"ends at {last_rate:.3g}"
    return (
        f"Extending the run from {old_steps} to {recipe.steps} steps. The rest follows the schedule of a run of "
        f"{recipe.steps} steps: the rate goes from {old_rate:.3g} to {new_rate:.3g} at step {steps_done + 1}, "
        f"and {end}."
    )


def set_results_aside(folder: Path, step: int) -> None:
    """Moves what the run in `folder` exported after `step` to earlier/STEP/."""
    earlier = folder / "earlier" / str(step)
    for name in RESULTS:
        if (folder / name).exists():
            earlier.mkdir(parents=True, exist_ok=True)
            if (earlier / name).is_dir():  # A run was killed just after this move, and then exported again.
                shutil.rmtree(earlier / name)
            (folder / name).replace(earlier / name)


def checkpoint_of(location: str) -> str:
    """The exported model if `location` is a run's folder, and otherwise `location` itself."""
    folder = files.user_path(location)
    if not (folder / "run.json").is_file() or (folder / files.CONFIG).is_file():
        return location
    model = folder / MODEL
    if atomic.current_file(model, files.CONFIG):
        return str(model)
    if (folder / lora.FILE_IN_RUN_FOLDER).exists():
        raise ValueError(
            f"the run in {folder} has adapters and no model: run its command again with --merge, which takes no step"
        )
    raise ValueError(f"the run in {folder} has no result yet: run its command again to finish it")
