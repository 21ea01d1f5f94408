"""Joining other processes, with a coordinator on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from dsv4_jax.cli import cluster

PROGRAM = """
import os, signal, jax
from dsv4_jax.cli.cluster import join_processes
join_processes("auto", None, None)
print(jax.config.values["jax_cuda_visible_devices"], flush=True)
os.kill(os.getpid(), signal.SIGTERM)
"""


UNSEEDED = """
import sys
import dsv4_jax as dsv4
from dsv4_jax.cli.options import mesh_of
model = dsv4.load("demo", mesh=mesh_of("data=2", sys.argv[1], 2, int(sys.argv[2])), layers=1)
for _ in range(2):
    print("drew", dsv4.Engine(model, max_requests=1, max_len=128).submit([5]).random_stream, file=sys.stderr)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_alone_on_a_slurm_node_a_process_sees_every_gpu_and_sigterm_stops_it():
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMPI_", "SLURM_"))} | {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "JAX_PLATFORMS": "cpu",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, timeout=200)
    assert (result.stdout.split()[-1:], result.returncode) == ([b"all"], -signal.SIGTERM), result.stderr


@pytest.mark.parametrize(
    ("environment", "takes_all"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, True),
        ({"SLURM_NTASKS": "16", "SLURM_STEP_NUM_NODES": "2"}, False),
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "JAX_LOCAL_DEVICE_IDS": "0,1"}, False),
        ({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, False),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, True),
    ],
)
def test_processes_that_share_a_node_keep_jaxs_choice(monkeypatch, environment, takes_all):
    monkeypatch.setattr(os, "environ", environment)
    assert cluster._local_device_ids() == ([] if takes_all else None)


@pytest.mark.mesh
@pytest.mark.slow
def test_two_processes_draw_the_same_fresh_numbers_for_an_unseeded_request():
    address = f"127.0.0.1:{free_port()}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_COORDINATOR_BIND_ADDRESS": address}
    with contextlib.ExitStack() as stack:
        pair = []
        for process_id in "01":
            command = [sys.executable, "-c", UNSEEDED, address, process_id]
            pair.append(subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True))
            stack.callback(stack.enter_context(pair[-1]).kill)
        errors = [process.communicate(timeout=300)[1] for process in pair]
    first, second = ([line for line in error.splitlines() if line.startswith("drew")] for error in errors)
    assert first == second and len(set(first)) == 2, errors
