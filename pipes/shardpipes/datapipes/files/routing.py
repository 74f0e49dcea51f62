"""The function behind `routed_decode()`, and its default handler."""

import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from shardpipes.datapipes.files.handles import Item, naming, pair
from shardpipes.datapipes.files.streams import read_from_stream
from shardpipes.media.images import decode_image

Handler = Callable[[Any, Any], Any]


def _image(data: bytes) -> Any:
    return decode_image(data, "RGB") / 255


# As in `decode`, pickles are absent on purpose: loading one runs code.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), json.loads),
    **dict.fromkeys(("jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm"), _image),
}


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1][1:]


def default_handler(key: Any, data: Any) -> Any:
    """Decode data by its extension, or return None for an unknown extension."""
    decode = _DECODERS.get(str(key).lower())
    return decode and decode(data.encode() if isinstance(data, str) else data)


@dataclass(frozen=True)
class Router:
    """A function that decodes an item with the first handler that returns something."""

    handlers: list[Handler]
    key_fn: Callable[[str], Any]

    def __call__(self, item: Item) -> Item:
        path, data = read_from_stream(item) if hasattr(pair(item)[1], "read") else pair(item)
        key = self.key_fn(path)
        for handler in self.handlers:
            with naming(path) if handler is default_handler else nullcontext():
                if (result := handler(key, data)) is not None:
                    return path, result
        return path, data
