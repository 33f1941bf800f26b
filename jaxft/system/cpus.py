"""How many CPUs a process may keep busy."""

import contextlib
import os
from pathlib import Path

# The files that hold a container's quota and its period, in cgroups 2 and 1.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cpus(sharers: int = 1) -> int:
    """Counts the CPUs that this process may keep busy.

    The bounds are Slurm's allocation, and the affinity and container's quota that `sharers` processes split.
    Queries have a limit on the clock, so running more at once than this would make right ones time out.
    """
    count = len(allowed_cpus())
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max" for no quota.
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            count = min(count, quota // period) if quota > 0 else count
    return max(min(count // sharers, int(os.environ.get("SLURM_CPUS_PER_TASK") or count)), 1)
