"""The base of the classes that take `remote_group`."""

from typing import Any, Self

from twinkle_mcore.runtime import session


class Placeable:
    """On a Ray driver, calling the class builds the object on a group's workers and returns a handle."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        driver = session.ray_driver()
        return super().__new__(cls) if driver is None else driver.place(cls, arguments, keywords)
