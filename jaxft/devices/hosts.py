"""Several processes that run one job: how they find each other, and how they agree."""

import argparse
import glob
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxft.errors import UserError
from jaxft.system import cpus, storage

# When one process dies or exits alone, the others end within about this long.
_PATIENCE_SECONDS = 40
# A slice's runtime answers only once all of its hosts have started.
_PROBE_SECONDS = 300


def start(options: argparse.Namespace) -> None:
    """Joins the job's processes; one that runs alone contacts nothing. Call before JAX uses a device."""
    if (arguments := cluster_arguments(options, os.environ)) is None:
        return
    jax.distributed.initialize(
        heartbeat_timeout_seconds=_PATIENCE_SECONDS, shutdown_timeout_seconds=_PATIENCE_SECONDS, **arguments
    )


def cluster_arguments(options: argparse.Namespace, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`; None for a process that runs alone."""
    address, count, number = given = options.coordinator, options.process_count, options.process_id
    if given != (None, None, None):
        host, _, port = (address or "").rpartition(":")
        if None in given or not host or not port.isdecimal() or not 0 <= number < count:
            raise UserError(
                "Give all of --coordinator HOST:PORT, --process-count N and --process-id, from 0 to N - 1."
            )
        arguments = {"coordinator_address": address, "num_processes": count, "process_id": number}
        if host in ("localhost", "127.0.0.1"):  # JAX would listen on every interface.
            arguments["coordinator_bind_address"] = address
        return arguments | {"cluster_detection_method": "deactivate"} if count > 1 else None
    # Not SLURM_NTASKS, which a batch script also passes to a process that it starts without srun.
    if (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        gpus = [gpu for gpu in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
        # JAX gives a task the GPU of its own number. That is wrong for a node's only task, or a bound one.
        takes_all = len(gpus) == 1 or tasks == int(environment.get("SLURM_STEP_NUM_NODES", 0))
        own = list(range(len(gpus))) if gpus and takes_all else None
        return {"cluster_detection_method": "slurm", "local_device_ids": own}
    return {} if _is_part_of_a_tpu_slice(environment) else None


def _is_part_of_a_tpu_slice(environment: Mapping[str, str]) -> bool:
    has_chips = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
    if not has_chips or not importlib.util.find_spec("libtpu"):
        return False
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return False
    if int(environment.get("MEGASCALE_NUM_SLICES", 1)) > 1:
        return True
    if "TPU_WORKER_HOSTNAMES" in environment:
        return "," in environment["TPU_WORKER_HOSTNAMES"]
    return _hosts_in_the_tpu_slice() > 1


def _hosts_in_the_tpu_slice() -> int:
    """Asks the TPU runtime, which alone knows, in a child: asking here would make it too late to connect."""
    question = [sys.executable, "-c", "import jax; print(jax.process_count('tpu'))"]
    try:
        answer = subprocess.run(question, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise UserError(
            f"The TPU runtime did not start within {_PROBE_SECONDS} s. On a slice of several hosts it waits "
            "for all of them, so run the command on every host."
        ) from error
    if answer.returncode:
        cause = "\n  ".join(answer.stderr.strip().splitlines()[-5:]) or f"exit status {answer.returncode}"
        raise UserError(
            f"The TPU runtime cannot start:\n  {cause}\nEnd any other process that holds the chips. "
            "To run without them, set JAX_PLATFORMS=cpu."
        )
    return int(answer.stdout.split()[-1])


def is_first() -> bool:
    """Whether this is process 0, which prints, and writes everything but the checkpoints' arrays."""
    return jax.process_index() == 0


def gather(value: Any = None) -> list[Any]:
    """Every process's JSON value, in order. Returns once all have called it."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value, default=str).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = data.ljust(1 << max(longest.bit_length(), 10))  # Few sizes, so few compilations.
    rows = multihost_utils.process_allgather(np.frombuffer(padded, "u1"))
    return [json.loads(row.tobytes()) for row in rows]


def on_first(action: Callable[[], Any]) -> Any:
    """Runs `action` on the first process while the others wait. All get its JSON result, or its error."""
    gather()
    result, problem = None, None
    if is_first():
        try:
            result = action()
        except UserError as error:
            problem = str(error)
    result, problem = gather([result, problem])[0]
    if problem:
        raise UserError(problem)
    return result


def require_same(what: str, value: Any) -> None:
    values = gather(value)
    if different := [number for number, other in enumerate(values) if other != values[0]]:
        raise UserError(
            f"{what} on process {different[0]} differs from process 0's. Give every host the same."
        )


def processes_without(folder: storage.Place, seconds: float = 0) -> list[int]:
    """The processes on which `folder` is not process 0's: a file put there does not appear in `seconds`."""
    names = gather(f".shared.{uuid.uuid4().hex}.partial")
    if len(names) == 1:
        return []
    probe = folder / names[0]
    on_first(lambda: storage.write_text(probe, ""))
    deadline = time.monotonic() + seconds
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(1)
    seen = gather(probe.exists())
    on_first(probe.unlink)
    return [number for number, is_seen in enumerate(seen) if not is_seen]


def own_cpus() -> int:
    """This process's part of the CPUs that it shares with the job's other processes. All must call it."""
    own = [socket.gethostname(), cpus.allowed_cpus()]
    return cpus.usable_cpus(sharers=gather(own).count(own))
