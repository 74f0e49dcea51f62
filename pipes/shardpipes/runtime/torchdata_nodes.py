"""A pipe as a `torchdata.nodes` node. It is imported on demand, as torchdata loads slowly."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torchdata.nodes import BaseNode

if TYPE_CHECKING:
    from shardpipes.runtime.stateful import PipeDataset


class PipeNode(BaseNode):  # type: ignore[misc]
    """The result of `pipe.as_node()`. Each `reset` without a state begins a new epoch."""

    def __init__(self, dataset: "PipeDataset[Any]") -> None:
        super().__init__()
        self._dataset = dataset
        self._items: Iterator[Any] = iter(())

    def set_epoch(self, epoch: int) -> None:
        self._dataset.set_epoch(epoch)

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is not None:
            self._dataset.load_state_dict(initial_state)
        self._items = self._dataset._items(pads=True)

    def next(self) -> Any:
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        return self._dataset.state_dict()
