"""Registering users' chain methods, and finding the input among a class form's arguments."""

from typing import Any

# torchdata's names for a class's first argument.
_INPUT_NAMES = ("datapipe", "source_datapipe", "source_dp", "source_iterdatapipe")


def register(base: Any, name: str, cls: type) -> None:
    """Make `cls` the chain method `name` of `base`.

    A class may replace an earlier class of the same name, as when a notebook's cell runs again.
    """
    earlier = base.functions.get(name)
    if hasattr(base, name) or (earlier and earlier.__qualname__ != cls.__qualname__):
        raise ValueError(f"DataPipes already have a method {name!r}; choose another name")
    base.functions[name] = cls


def split_input(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return a class form's positional arguments, starting with its input DataPipe.

    If the input was passed by keyword, it is removed from `kwargs`.
    """
    if not (args := args or tuple(kwargs.pop(name) for name in _INPUT_NAMES if name in kwargs)):
        raise TypeError(f"{cls.__name__} takes a DataPipe as its first argument")
    return args
