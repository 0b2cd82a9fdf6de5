"""Take out the nulls with which Arrow gives each tool call the arguments of all the others."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

_FREE_FORM = ("arguments", "parameters")  # A chat template prints these whole.


def null_remover(kind: pa.DataType, is_free_form: bool = False) -> Callable[[Any], Any]:
    """For values of this type. In a struct, a null cannot be told from a key that was never there."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        of_item = null_remover(kind.value_type, is_free_form)
        return _same if of_item is _same else lambda items: items and list(map(of_item, items))
    if not pa.types.is_struct(kind):
        return _same
    of_field = {field.name: null_remover(field.type, is_free_form or field.name in _FREE_FORM) for field in kind}
    if not is_free_form and all(remove is _same for remove in of_field.values()):
        return _same
    return lambda fields: (
        fields
        and {
            name: of_field.get(name, _same)(value)
            for name, value in fields.items()
            if value is not None or not is_free_form
        }
    )


def _same(value: Any) -> Any:
    return value
