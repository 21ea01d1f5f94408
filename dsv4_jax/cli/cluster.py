"""Joins the processes of a command that runs with `--coordinator`."""

import os
import re
import sys

import jax

AUTO = "auto"
"""The coordinator that JAX finds by itself, under Slurm or MPI."""


def join_processes(coordinator: str, processes: int | None, process_id: int | None) -> None:
    """Connects this process to the others. It must come before any other use of JAX.

    From then on only the first process writes to standard output.

    Args:
        coordinator: HOST:PORT of the first process, or "auto".
        processes: How many there are. "auto" finds this too.
        process_id: Which this one is, from 0. "auto" finds this too.
    """
    if coordinator != AUTO:
        address = re.fullmatch(r".+:(\d{1,5})", coordinator)
        if address is None or not 0 < int(address[1]) < 2**16:
            raise ValueError(f"--coordinator takes HOST:PORT or auto, got {coordinator!r}")
        if processes is None or process_id is None or process_id >= processes:
            raise ValueError("--coordinator HOST:PORT needs --processes, and a --process-id below that")

    # That service would take SIGTERM for itself, and the command would neither save nor stop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            None if coordinator == AUTO else coordinator, processes, process_id, local_device_ids=_local_device_ids()
        )
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"--coordinator {coordinator} could not join the processes: {error}") from None
    if jax.process_index() != 0:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (It stays open until the process ends.)


def _local_device_ids() -> list[int] | None:
    """Under Slurm and MPI, None makes JAX give each process one GPU. An empty list leaves it all of its node's."""
    if _is_alone_on_its_node() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return []
    return None


def _is_alone_on_its_node() -> bool:
    """Whether a launcher says so. `mpirun` may run inside a Slurm job, so it is asked first."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return "SLURM_NTASKS" in os.environ and os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
