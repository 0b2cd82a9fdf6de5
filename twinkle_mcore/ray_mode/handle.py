"""What the driver holds in place of a model or a sampler."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from twinkle_mcore.ray_mode.team import Placed, Team


class Handle:
    """A public method that has no special form here runs on every rank, and gives the first rank's result."""

    _NOT_REMOTE: tuple[str, ...] = ()

    def __init__(self, team: Team, kind: type, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._kind = kind
        self.placed = Placed(team, functools.partial(kind, *arguments, **keywords))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"A Ray driver's {type(self).__name__} has no attribute {name!r}.")
        if name in self._NOT_REMOTE:
            raise AttributeError(f"`{name}` works on objects inside the workers, so a Ray driver cannot use it.")
        if callable(getattr(self._kind, name, None)):
            return functools.partial(self.placed.call, name)
        return self.placed.run(getattr, name)
