"""The stage of `webdataset()`."""

from dataclasses import dataclass
from typing import Any

from shardpipes.datapipes.files.handles import Item
from shardpipes.datapipes.files.neighbours import LEFT_OUT, Neighbours
from shardpipes.formats.tar import split_name


@dataclass(frozen=True, eq=False)
class WebDataset(Neighbours):
    """Joins the neighbouring files whose names differ only in their extension into one dict."""

    name, members, maker = "webdataset", "the members of a sample", "load_from_tar"

    def key(self, path: str, content: Any) -> Any:
        return split[0] if (split := split_name(path)) else LEFT_OUT

    def joined(self, key: str, group: list[Item]) -> dict[str, Any]:
        return {"__key__": key} | {path[len(key) :]: content for path, content in group}
