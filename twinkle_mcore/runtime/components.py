"""Turn a name, a class or an instance into an instance, as every `*_cls` and `*_func` argument needs."""

from collections.abc import Mapping
from typing import Any


def find_class(choice: Any, known: Mapping[str, Any], kind: str) -> Any:
    """Look a name up among the built-in classes; anything else is returned as it came."""
    if not isinstance(choice, str):
        return choice
    if choice not in known:
        raise ValueError(f"Unknown {kind} {choice!r}. Choose one of {', '.join(sorted(known))}, or pass a class.")
    return known[choice]


def build_component(choice: Any, known: Mapping[str, Any], kind: str, /, **options: Any) -> Any:
    """Construct `choice` with `options`. An instance is returned unchanged and takes no options."""
    found = find_class(choice, known, kind)
    if isinstance(found, type):
        return found(**options)
    if options:
        raise TypeError(f"The {kind} is already built, so it cannot take {', '.join(sorted(options))}.")
    return found
