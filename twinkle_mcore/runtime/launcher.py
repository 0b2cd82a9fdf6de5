"""Where this process stands in its job, as torchrun or srun describe it."""

import os
import re


def _setting(torchrun_name: str, slurm_name: str, default: int) -> int:
    if "WORLD_SIZE" in os.environ:
        return int(os.environ.get(torchrun_name, default))
    # A batch script inherits Slurm's task variables too; only srun's own tasks have a step size.
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return int(os.environ[slurm_name])
    return default


def world_size() -> int:
    return _setting("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)


def rank() -> int:
    return _setting("RANK", "SLURM_PROCID", 0)


def local_rank() -> int:
    return _setting("LOCAL_RANK", "SLURM_LOCALID", 0)


def is_master() -> bool:
    """Whether this is the job's first process."""
    return rank() == 0


def export_rendezvous() -> None:
    """Under srun, name the first node as the meeting place, as torchrun would."""
    if "WORLD_SIZE" in os.environ:
        return
    os.environ.setdefault("MASTER_ADDR", first_host(os.environ["SLURM_STEP_NODELIST"]))
    os.environ.setdefault("MASTER_PORT", str(20000 + int(os.environ["SLURM_JOB_ID"]) % 10000))


def first_host(node_list: str) -> str:
    """The first name of a Slurm host list such as `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]
