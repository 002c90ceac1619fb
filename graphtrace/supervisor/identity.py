"""A process's rank and name, from its process group or from its launcher's variables."""

import os
from typing import NamedTuple

from graphtrace.model.messages import Identity

RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's own ranks
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Role(NamedTuple):
    rank: int
    world_size: int
    name: str
    is_helper: bool
    job: str
    launch: str


def role_of(identity: Identity, is_forked: bool, fallback_name: str) -> Role:
    rank, world_size = identity.rank, identity.world_size
    for names in RANK_VARIABLES if rank < 0 else ():
        number, size = (identity.variables.get(name, "") for name in names)
        if number.isdecimal():
            rank, world_size = int(number), int(size) if size.isdecimal() else 1
            break
    own_name = identity.name if identity.name not in ("", "MainProcess") else ""
    if identity.worker >= 0:
        own_name = f"DataLoader worker {identity.worker}"
    # A child inherits its parent's variables. With a process group of its own, it is a rank.
    is_helper = identity.worker >= 0 or (identity.rank < 0 and (is_forked or bool(own_name)))
    name = own_name or fallback_name
    if world_size > 1:
        name = f"{name} of rank {rank}" if is_helper else f"rank {rank}"
    job = "/".join(
        identity.variables.get(each, "") for each in ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
    )
    # torchrun makes this folder anew on each host, for each launch and each restart.
    launch = os.path.dirname(os.path.dirname(identity.variables.get("TORCHELASTIC_ERROR_FILE", "")))
    return Role(max(rank, 0), max(world_size, 1), name, is_helper, job, launch)
