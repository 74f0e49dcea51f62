"""The csv module's reader, with a limit on the size of a field that is separate from the user's.

`csv.field_size_limit` holds for the whole process, and its default is too low for long texts. Each
instance of the module behind it has its own limit, so this file makes a second instance.
"""

from collections.abc import Callable, Iterator
from importlib.util import find_spec, module_from_spec
from typing import Any


def _own_instance() -> Any:
    spec: Any = find_spec("_csv")
    spec.loader.exec_module(module := module_from_spec(spec))
    module.field_size_limit(2**31 - 1)
    return module


_csv = _own_instance()
# It takes the arguments of `csv.reader`, but a dialect only as an object, and not by its name.
reader: Callable[..., Iterator[list[str]]] = _csv.reader
Error: type[Exception] = _csv.Error  # what `reader` raises; it is not `csv.Error`
