"""Joining other processes, with a coordinator on loopback."""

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


def test_alone_on_a_slurm_node_a_process_sees_every_gpu_and_sigterm_stops_it():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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
