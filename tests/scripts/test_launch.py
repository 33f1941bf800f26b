"""The launch scripts, against stand-ins for gcloud, Slurm and Python that record what they are given."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
TRAIN = ["--config", "configs/bird.py:full", "--config.output_dir=my runs/it's $HOME"]
RECORD = 'printf "%s\\n" "$@" >> "$HOME/$(basename "$0").log"\n'
STAND_INS = {
    "sbatch": RECORD + "SLURM_JOB_ID=7 bash",
    "srun": RECORD + 'while [[ $1 == --* ]]; do shift; done; "$@"',
    "scontrol": RECORD,
    "python": RECORD + 'exit "${STATUS:-0}"',
    # As on a system that follows PEP 668, pip installs only into a folder that it is given.
    "python3": '[[ $* == *" --target .uv "* ]] && mkdir -p .uv/bin && cp "$HOME/bin/stand-in-uv" .uv/bin/uv',
    "stand-in-uv": 'if [ "$1" = venv ]; then mkdir -p .venv/bin && cp "$HOME/bin/python" .venv/bin; fi',
    # As macOS's does, it knows --null and none of GNU's own long options.
    "tar": f'for each; do [[ $each != --* || $each == --null ]] || exit 1; done; {shutil.which("tar")} "$@"',
    "gcloud": RECORD
    + 'cd "$HOME"; last=${*: -1}; if [ "$4" = scp ]; then cp "$5" .; else bash -c "${last#*=}"; fi',
}


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, code in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    own = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHON": "python"}
    own |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "*"}
    return lambda *command, **more: subprocess.run(command, env=own | more, capture_output=True, text=True)


def recorded(folder, name):
    return (folder / f"{name}.log").read_text().splitlines()


@pytest.mark.parametrize("is_dry", [True, False])
def test_slurm_gets_a_task_for_each_gpu_and_the_arguments_as_typed(shell, tmp_path, is_dry):
    options = ["--dry-run"] * is_dry + ["--nodes", "2", "--gpus-per-node=4", "--time=1:00:00"]
    result = shell(SCRIPTS / "launch_slurm.sh", *options, "--", *TRAIN)
    if is_dry:
        assert not list(tmp_path.glob("*.log"))
        result = shell("bash", "-c", result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert {"--nodes=2", "--ntasks-per-node=4", "--time=1:00:00"} <= {*recorded(tmp_path, "sbatch")}
    assert recorded(tmp_path, "python") == ["-m", "jaxft.train", *TRAIN]
    assert not (tmp_path / "scontrol.log").exists()


@pytest.mark.parametrize("given", [[], ["--cpus-per-task=12"], ["--cpus-per-gpu=6"]])
def test_slurm_tasks_get_cpus_to_run_sql_on(shell, tmp_path, given):
    shell(SCRIPTS / "launch_slurm.sh", "--nodes=1", "--gpus-per-node=2", *given, "--", *TRAIN)
    for command in ("sbatch", "srun"):
        asked = [each for each in recorded(tmp_path, command) if each.startswith("--cpus")]
        assert asked == (given or ["--cpus-per-task=4"])


@pytest.mark.parametrize(("status", "queues_again"), [("143", True), ("2", False)])
def test_a_slurm_job_queues_again_only_after_a_preemption(shell, tmp_path, status, queues_again):
    result = shell(SCRIPTS / "launch_slurm.sh", "--nodes=1", "--gpus-per-node=1", "--", *TRAIN, STATUS=status)
    assert result.returncode == int(status)
    assert (tmp_path / "scontrol.log").exists() == queues_again


def test_the_tpu_dry_run_prints_commands_for_all_workers_and_runs_none(shell, tmp_path):
    result = shell(SCRIPTS / "launch_tpu.sh", "--dry-run", "pod", "--zone=z", "--project=p", "--", *TRAIN)
    commands = [line for line in result.stdout.splitlines() if not line.startswith("#")]
    assert [line.split()[4] for line in commands] == ["scp", "ssh", "ssh"]
    assert all("--zone=z --project=p --worker=all" in line for line in commands)
    assert not list(tmp_path.glob("*.log"))


def test_a_tpu_host_gets_the_checkout_and_the_arguments_as_typed(shell, tmp_path):
    result = shell(SCRIPTS / "launch_tpu.sh", "pod", "--zone=z", "--", *TRAIN)
    assert result.returncode == 0, result.stderr
    for _ in range(100):  # Training is started in the background.
        if (tmp_path / "python.log").exists() and len(recorded(tmp_path, "python")) == 5:
            break
        time.sleep(0.1)
    assert recorded(tmp_path, "python") == ["-m", "jaxft.train", *TRAIN]
    assert (tmp_path / "jaxft/configs/bird.py").is_file()


@pytest.mark.parametrize(
    "command",
    [
        ["launch_tpu.sh", "pod", "--", "x"],
        ["launch_tpu.sh", "pod", "--zone=z"],
        ["launch_slurm.sh", "--nodes", "two", "--gpus-per-node", "1", "--", "x"],
        ["launch_slurm.sh", "--nodes"],
    ],
)
def test_missing_arguments_exit_2_with_the_usage(shell, command):
    result = shell(SCRIPTS / command[0], *command[1:])
    assert result.returncode == 2 and "usage: scripts/launch" in result.stderr


WITH_COMPILER = """echo "$*" >> "$HOME/with_compiler.log"
if [ $# = 2 ]; then exit "$INSTALLING"; elif [ "$2" = tpu ]; then exit "$COMPILING"; fi"""


@pytest.mark.parametrize(
    ("installing", "compiling", "status", "is_lowered"),
    [("0", "0", 0, False), ("69", "0", 0, True), ("2", "0", 2, False), ("0", "69", 69, False)],
)
def test_ci_lowers_for_a_tpu_only_when_the_compiler_cannot_be_installed(
    shell, tmp_path, installing, compiling, status, is_lowered
):
    script = shutil.copy(
        SCRIPTS / "check_tpu_programs.sh", shutil.copytree(tmp_path / "bin", tmp_path / "scripts")
    )
    Path(shutil.copy(script, tmp_path / "scripts/with_compiler.sh")).write_text(f"#!/bin/sh\n{WITH_COMPILER}")
    result = shell(script, INSTALLING=installing, COMPILING=compiling)
    assert result.returncode == status
    calls = "\n".join(recorded(tmp_path, "with_compiler"))
    assert ("--lower-only" in calls, "test_lowering" in calls) == (is_lowered, is_lowered)
    assert ("NOT COMPILED" in result.stdout) == is_lowered
