"""One of two processes that save, fail and stop together, as a run's do, but with no model to compile.

`test_processes.py` starts it with a folder and the flags of `--coordinator`, and reads what it prints.
"""

import os
import resource
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dsv4_jax.cli.options import mesh_of
from dsv4_jax.parallel import processes
from dsv4_jax.training.run.checkpoints import Checkpoints
from dsv4_jax.training.signals import StopSignals


def main(folder, coordinator, process_id):
    report = sys.stdout  # `mesh_of` silences all processes but the first.
    mesh = mesh_of("data=2", coordinator, 2, process_id)
    values = np.random.default_rng(0).standard_normal(100_000, np.float32)
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    tree = {"w": jax.make_array_from_callback(values.shape, sharding, values.__getitem__)}
    checkpoints = Checkpoints(folder, mesh)

    with StopSignals(mesh) as signals:
        signals.defer()
        for step in range(1, 10):
            if step == 3 and process_id == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            checkpoints.save(step, tree)
            if number := signals.agreed():
                print(f"signal {number} at step {step}", file=report)
                break

    if process_id == 1:  # Only its disk is full.
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    try:
        checkpoints.save(4, tree)
    except OSError as error:
        print(error, file=report)

    with processes.writing(mesh) as is_writer:
        if is_writer:  # Only the other process reads this file.
            largest = max(folder.glob("3/default/ocdbt.process_1/d/*"), key=lambda file: file.stat().st_size)
            largest.write_bytes(b"")
    shapes = {"w": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)}
    restored = checkpoints.restore_latest(shapes, lambda line: print(line, file=report))
    np.testing.assert_array_equal(processes.on_host(restored["w"]), values)
    report.flush()


if __name__ == "__main__":
    folder, _, coordinator, _, _, _, process_id = sys.argv[1:]
    main(Path(folder), coordinator, int(process_id))
