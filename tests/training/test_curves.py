"""The log of a loop of one's own, as TensorBoard's own readers see it."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator

import dsv4_jax as dsv4
from tests.training.small import curves, log


def write_steps(folder, steps, offset=0.0, **how):
    run_log = dsv4.RunLog(folder, **how)
    for step in steps:
        run_log.write("training", step, {"loss": step + offset})


def test_each_number_is_a_curve(tmp_path):
    metrics = {"loss": jnp.bfloat16(1.5), "skipped": np.True_, "load": np.array([1, 3, 2]), "stage": "dense"}
    dsv4.RunLog(tmp_path / "new").write("training", jnp.int32(7), metrics | {"norm": math.inf})
    drawn = curves(tmp_path / "new")
    assert math.isnan(drawn.pop("training/norm")[0][1])
    assert drawn == {"training/loss": [(7, 1.5)], "training/skipped": [(7, 1)], "training/load_max": [(7, 3)]}
    assert log(tmp_path / "new")[0].items() >= {"load": [1, 3, 2], "stage": "dense", "norm": None}.items()


def test_no_step_is_doubled_after_a_resume_even_for_a_tensorboard_that_is_running(tmp_path):
    write_steps(tmp_path, [1, 2, 3, 4])
    running = plugin_event_accumulator.EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    first_time = running.Tensors("training/loss")[0].wall_time
    write_steps(tmp_path, [3, 4, 5], offset=0.5, resume_after=2)
    assert curves(tmp_path) == {"training/loss": [(1, 1), (2, 2), (3, 3.5), (4, 4.5), (5, 5.5)]}
    points = running.Reload().Tensors("training/loss")
    assert [point.step for point in points] == [1, 2, 3, 4, 5] and points[0].wall_time == first_time


def test_a_damaged_event_file_is_made_again_and_those_of_others_stay(tmp_path):
    write_steps(tmp_path, [1, 2])
    (file,) = tmp_path.glob("events.*")
    file.write_bytes(file.read_bytes()[:-30])
    (tmp_path / "events.out.tfevents.1.other").touch()
    write_steps(tmp_path, [3], resume_after=2)
    assert curves(tmp_path) == {"training/loss": [(1, 1), (2, 2), (3, 3)]}
    assert (tmp_path / "events.out.tfevents.1.other").exists()


def test_a_log_is_not_lost_unasked(tmp_path):
    write_steps(tmp_path, [0, 1])
    with pytest.raises(ValueError, match=r"log\.jsonl exists: give resume_after"):
        dsv4.RunLog(tmp_path)
    with pytest.raises(ValueError, match="its own 'step'"):
        dsv4.RunLog(tmp_path, resume_after=1).write("training", 2, {"step": 2})
    assert len(log(tmp_path)) == 2
    write_steps(tmp_path, [0], offset=0.5, resume_after=0)
    assert curves(tmp_path) == {"training/loss": [(0, 0.5)]}
