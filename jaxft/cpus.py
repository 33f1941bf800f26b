"""How many CPUs a process may keep busy."""

import os


def usable_cpus(sharers: int = 1) -> int:
    """Within its affinity, its container's quota and its Slurm allocation, which `sharers` processes split.

    Queries have a limit on the clock, so running more at once than this would make right ones time out.
    """
    import joblib  # Here, so that --help does not wait for it.

    count = max(joblib.cpu_count() // sharers, 1)
    return min(count, int(os.environ.get("SLURM_CPUS_PER_TASK") or count))
