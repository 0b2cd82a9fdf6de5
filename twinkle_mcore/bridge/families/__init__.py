"""The supported model families, by `model_type`. Each module of this package lists its own in `FAMILIES`."""

import importlib
import pkgutil

from twinkle_mcore.bridge.family import Family

FAMILIES: dict[str, Family] = {}


def register_family(family: Family, *, replace: bool = False) -> None:
    """Make models of `family.model_type` loadable. Every rank must call it before building one."""
    if not isinstance(family, Family):
        raise TypeError(f"register_family takes a Family, not {type(family).__name__}.")
    if FAMILIES.get(family.model_type, family) is not family and not replace:
        raise ValueError(f"There is already a family for model_type={family.model_type!r}. Pass replace=True.")
    FAMILIES[family.model_type] = family


for _module in pkgutil.iter_modules(__path__):
    for _family in importlib.import_module(f"{__name__}.{_module.name}").FAMILIES:
        register_family(_family)
