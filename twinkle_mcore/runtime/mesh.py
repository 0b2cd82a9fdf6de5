"""How a job's ranks divide the model and the data."""

import math
from dataclasses import dataclass
from typing import Self

from twinkle_mcore.runtime import launcher
from twinkle_mcore.runtime.checks import one_of, positive_int

DEVICE_TYPES = ("cuda", "npu", "cpu")
AXES = ("pp", "dp", "fsdp", "cp", "tp")  # slowest first: neighbouring ranks share a TP group
EXPERT_AXES = ("pp", "expert_data", "ep", "etp")  # the same ranks, as the experts divide them


@dataclass(frozen=True, kw_only=True)
class DeviceMesh:
    """Sizes of the parallel axes. Build one with `from_sizes`."""

    dp_world_size: int = 1
    fsdp_world_size: int = 1
    tp_world_size: int = 1
    pp_world_size: int = 1
    cp_world_size: int = 1
    ep_world_size: int = 1
    etp_world_size: int = 1
    vpp_size: int = 1
    sequence_parallel: bool = False
    device_type: str | None = None

    @classmethod
    def from_sizes(
        cls,
        *,
        world_size: int = 1,
        dp_size: int | None = 1,
        fsdp_size: int | None = None,
        tp_size: int | None = None,
        pp_size: int | None = None,
        cp_size: int | None = None,
        sp_size: int | None = None,
        ulysses_size: int | None = None,
        ep_size: int | None = None,
        etp_size: int | None = 1,
        ep_fsdp_size: int | None = None,
        vpp_size: int | None = None,
        sequence_parallel: bool = False,
        device_type: str | None = None,
    ) -> Self:
        """The world is fsdp x pp x dp x cp x tp ranks; `dp_size=None` takes the ranks that are left.

        `sp_size` and `ulysses_size` are other names for `cp_size`.
        """
        fsdp, tp, pp = _size("fsdp_size", fsdp_size), _size("tp_size", tp_size), _size("pp_size", pp_size)
        ep, etp, vpp = _size("ep_size", ep_size), _size("etp_size", etp_size), _size("vpp_size", vpp_size)
        cp = _context_size(cp_size=cp_size, sp_size=sp_size, ulysses_size=ulysses_size)
        dp = _data_size(positive_int("world_size", world_size), dp_size, fsdp * pp * cp * tp)
        if vpp > 1 and pp == 1:
            raise ValueError(f"vpp_size={vpp} interleaves pipeline stages, so it needs a pp_size of at least 2.")
        stage_ranks = dp * fsdp * cp * tp
        if stage_ranks % (ep * etp):
            raise ValueError(f"ep_size x etp_size = {ep * etp} must divide a pipeline stage's {stage_ranks} ranks.")
        if ep_fsdp_size not in (None, stage_ranks // (ep * etp)):
            raise ValueError(f"ep_fsdp_size follows from the other sizes: here it is {stage_ranks // (ep * etp)}.")
        if device_type is not None:
            device_type = checked_device_type(device_type)
        return cls(
            dp_world_size=dp,
            fsdp_world_size=fsdp,
            tp_world_size=tp,
            pp_world_size=pp,
            cp_world_size=cp,
            ep_world_size=ep,
            etp_world_size=etp,
            vpp_size=vpp,
            sequence_parallel=sequence_parallel,
            device_type=device_type,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each of `AXES`."""
        return tuple(getattr(self, f"{axis}_world_size") for axis in AXES)

    @property
    def world_size(self) -> int:
        return math.prod(self.shape)

    @property
    def data_world_size(self) -> int:
        return self.dp_world_size * self.fsdp_world_size

    def coordinate(self, axis: str, rank: int | None = None) -> int:
        """Where `rank` (by default this process) lies on one axis."""
        index = AXES.index(axis)
        rank = launcher.rank() if rank is None else rank
        return rank // math.prod(self.shape[index + 1 :]) % self.shape[index]

    def data_rank_of(self, rank: int) -> int:
        return rank // (self.cp_world_size * self.tp_world_size) % self.data_world_size

    @property
    def data_rank(self) -> int:
        return self.data_rank_of(launcher.rank())

    @property
    def dp_rank(self) -> int:
        return self.coordinate("dp")

    @property
    def fsdp_rank(self) -> int:
        return self.coordinate("fsdp")

    @property
    def tp_rank(self) -> int:
        return self.coordinate("tp")

    @property
    def pp_rank(self) -> int:
        return self.coordinate("pp")

    @property
    def cp_rank(self) -> int:
        return self.coordinate("cp")

    @property
    def ep_rank(self) -> int:
        return launcher.rank() // self.etp_world_size % self.ep_world_size

    @property
    def etp_rank(self) -> int:
        return launcher.rank() % self.etp_world_size

    @property
    def expert_data_world_size(self) -> int:
        """How many ranks of a pipeline stage have the same part of the same experts."""
        return self.world_size // (self.pp_world_size * self.ep_world_size * self.etp_world_size)

    @property
    def expert_data_rank(self) -> int:
        return launcher.rank() // (self.etp_world_size * self.ep_world_size) % self.expert_data_world_size

    def get_slice(self, count: int) -> slice:
        """This rank's contiguous share of `count` items; lower ranks take the remainder."""
        share, extra = divmod(count, self.data_world_size)
        start = self.data_rank * share + min(self.data_rank, extra)
        return slice(start, start + share + (self.data_rank < extra))

    def check_process_count(self) -> None:
        if self.world_size != launcher.world_size():
            raise ValueError(
                f"The mesh ({self}) needs {self.world_size} processes, but the job has {launcher.world_size()}. "
                f"Start it with `torchrun --nproc_per_node={self.world_size}`, or pass dp_size=None to fill the job."
            )

    def __str__(self) -> str:
        sizes = {**dict(zip(AXES, self.shape, strict=True)), "vpp": self.vpp_size}
        sizes |= {"ep": self.ep_world_size, "etp": self.etp_world_size}
        suffix = {"tp": "+sp" if self.sequence_parallel else ""}
        names = [f"{axis}{size}{suffix.get(axis, '')}" for axis, size in sizes.items() if size > 1]
        return " x ".join(names) or "one device"


def checked_device_type(name: str) -> str:
    device_type = {"gpu": "cuda"}.get(str(name).lower(), str(name).lower())
    one_of("device_type", device_type, DEVICE_TYPES)
    return device_type


def _size(name: str, value: int | None) -> int:
    return 1 if value is None else positive_int(name, value)


def _context_size(**names: int | None) -> int:
    given = {name: size for name, value in names.items() if (size := _size(name, value)) > 1}
    if len(set(given.values())) > 1:
        raise ValueError(f"cp_size, sp_size and ulysses_size name one axis, so they must agree; got {given}.")
    return max(given.values(), default=1)


def _data_size(world_size: int, dp_size: int | None, other_ranks: int) -> int:
    if dp_size is None:
        total = launcher.world_size() if world_size == 1 else world_size
        if total % other_ranks:
            divisors = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
            raise ValueError(
                f"fsdp x pp x cp x tp = {other_ranks} does not divide the job's {total} process(es). "
                f"Make that product one of {divisors}, or start a multiple of {other_ranks} with torchrun."
            )
        return total // other_ranks
    dp = positive_int("dp_size", dp_size)
    if world_size not in (1, dp * other_ranks):
        raise ValueError(f"world_size={world_size}, but fsdp x pp x dp x cp x tp = {dp * other_ranks}.")
    return dp
