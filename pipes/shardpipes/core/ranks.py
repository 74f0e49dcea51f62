"""Which rank this process is, and how an epoch is distributed over the ranks."""

import os
from dataclasses import dataclass
from typing import Any, cast, get_args

import torch.distributed as dist

from shardpipes import checks, settings
from shardpipes.errors import PipeOrderError
from shardpipes.settings import Distribution

_VARIABLE = "SHARDPIPES_DATASET_DISTRIBUTION"
# Where launchers that don't set RANK say how many processes they started. SLURM_NTASKS is not
# among them, as sbatch sets it for a script that runs as one process too.
_LAUNCHER_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class World:
    """This process's rank, the world size and the distribution, in a form to send to a worker."""

    rank: int
    size: int
    distribution: Distribution
    # A text such as "PMI_SIZE is 4", if there are several processes but the rank is unknown.
    unknown_rank_hint: str | None = None

    @classmethod
    def current(cls) -> "World":
        """Read the default process group, else RANK and WORLD_SIZE, else assume rank 0 of 1."""
        setting = settings.current.dataset_distribution or os.environ.get(_VARIABLE) or "shard"
        distribution = cast(Distribution, checks.choice(_VARIABLE, setting, get_args(Distribution)))
        if has_process_group():
            return cls(dist.get_rank(), dist.get_world_size(), distribution)
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            sizes = ((name, os.environ.get(name, "")) for name in _LAUNCHER_SIZES)
            hints = (
                f"{name} is {size}" for name, size in sizes if size.isdecimal() and int(size) > 1
            )
            return cls(0, 1, distribution, next(hints, None))
        rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise ValueError(
                f"the environment has RANK={rank!r} and WORLD_SIZE={size!r}; "
                "set them so that 0 <= RANK < WORLD_SIZE, or unset them"
            )
        return cls(int(rank), int(size), distribution)


@dataclass(frozen=True)
class Ranks:
    """The ranks that a shard splits over: `rank=` and `world_size=`, `group=`, or all ranks."""

    rank: int | None = None
    size: int | None = None
    group: Any = None

    @classmethod
    def checked(cls, rank: Any, world_size: Any, group: Any) -> "Ranks":
        """Validate the user's arguments. A 1-D `DeviceMesh` is replaced by its process group."""
        rank = checks.optional_integer("rank", rank, 0)
        size = checks.optional_integer("world_size", world_size)
        if (rank is None) != (size is None):
            raise ValueError(f"got rank={rank} and world_size={size}; give both or neither")
        if rank is not None and size is not None and rank >= size:
            raise ValueError(f"rank={rank} must be below world_size={size}; ranks count from 0")
        if hasattr(group, "get_group"):
            if group.ndim != 1:
                raise ValueError(
                    f"group is a mesh of {group.ndim} dimensions; "
                    "pass its data-parallel one, as in mesh['dp']"
                )
            group = group.get_group()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a process group that this rank is in, or a 1-D DeviceMesh, "
                f"not {group!r}"
            )
        return cls(rank, size, group if rank is None else None)

    def resolve(self, world: World) -> tuple[int, int]:
        """Return this process's rank and the number of ranks."""
        if self.rank is not None and self.size is not None:
            return self.rank, self.size
        if self.group is not None:
            return self.group.rank(), self.group.size()
        return world.rank, world.size

    def unknown(self, world: World) -> str | None:
        """A message if a launcher started several processes that don't know their ranks."""
        if world.unknown_rank_hint is None or self.size is not None:
            return None
        return (
            f"{world.unknown_rank_hint}, but no process group or RANK says which rank this is, so "
            "each process would get every sample. Call torch.distributed.init_process_group first, "
            "set RANK and WORLD_SIZE, or give sharding_filter rank= and world_size=. If each "
            "process is meant to get every sample, write .unsharded(), or set RANK=0 and "
            "WORLD_SIZE=1."
        )

    def check_known(self, world: World) -> None:
        """Raise the message of `unknown`, if there is one."""
        if (message := self.unknown(world)) is not None:
            raise PipeOrderError(message)

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group can't be pickled, and a spawned worker has none.
        if self.group is not None:
            return Ranks, (self.group.rank(), self.group.size())
        return Ranks, (self.rank, self.size)
