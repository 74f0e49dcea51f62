"""Pickling a pipe for a Ray actor, and the actor's replies.

Neither side can share memory with the other, and the actor can't import the user's `__main__`.
"""

import io
import pickle
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipes.core import buffers
from shardpipes.runtime.pickling import WorkerPickler, in_one_pickle
from shardpipes.torch_compat.torch_workers import is_plain
from shardpipes.workers import portable
from shardpipes.workers.transport.batch_pickler import reduced_array, reduced_tensor

_INLINE = 16 << 10  # A smaller array stays in the pickle, as Ray takes time for each object.
# The classes that this process has sent to actors, by their `id`.
_sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


class PickledWork:
    """A pipe and a `worker_init_fn` in one pickle, so that their functions share their globals."""

    def __init__(self, work: Any) -> None:
        pickler = _WorkPickler(file := io.BytesIO())
        try:
            with in_one_pickle():
                pickler.dump(work)
        except (pickle.PicklingError, TypeError, RuntimeError, NotImplementedError) as error:
            raise TypeError(
                "worker_type='ray' must pickle the pipe, collate_fn and worker_init_fn, with the "
                f"globals that their functions use, and can't: {error}. A lock, an open file or a "
                "value of multiprocessing can't go to another machine; make it in worker_init_fn."
            ) from error
        pickler.dump(dict(pickler.classes))
        _sent_classes.update(pickler.classes)
        self.data = file.getvalue()
        self._shared = [(tensor, tensor._version) for tensor in pickler.shared_tensors]

    def check_unchanged(self) -> None:
        """Raise if worker processes would see a change that the actors' copies don't have."""
        for tensor, version in self._shared:
            if tensor._version != version:
                raise RuntimeError(
                    f"the pipe holds a tensor of shape {tuple(tensor.shape)} in shared memory, "
                    "which was changed, but with worker_type='ray' each worker has a copy from its "
                    "start. Change it only between epochs, and omit persistent_workers=True."
                )


class _WorkPickler(WorkerPickler):
    """Also collects the classes and the tensors in shared memory that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: dict[int, type] = {}
        self.shared_tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes[id(value)] = value
        elif type(value) is torch.Tensor and is_plain(value) and not value.is_inference():
            self.shared_tensors += [value] if value.is_shared() else []
        return super().reducer_override(value)


def load_work(data: bytes) -> tuple[Any, dict[int, type]]:
    """In an actor, return the content of a `PickledWork`, and its classes by their senders' ids."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    return unpickler.load(), unpickler.load()


class PackedReply(NamedTuple):
    """A pickle and the bytes of its arrays, which Ray stores without pickling them again."""

    pickled: bytes
    arrays: list[buffers.Bytes]

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(array.size for array in self.arrays)

    def unpacked(self) -> Any:
        """Return the reply. Its arrays are copies, as those in Ray's store are read-only."""
        return pickle.loads(self.pickled, buffers=map(buffers.copy_of, self.arrays))


class ReplyPacker:
    """Packs an actor's replies. `classes` is from `load_work`."""

    def __init__(self, classes: dict[int, type]) -> None:
        self._classes = classes  # They must stay alive, or their ids could be used again.
        self._senders_ids = {id(cls): senders_id for senders_id, cls in classes.items()}

    def packed(self, reply: Any) -> PackedReply:
        arrays: list[buffers.Bytes] = []

        def keep_in_band(array: pickle.PickleBuffer) -> bool:
            if not (is_small := array.raw().nbytes <= _INLINE):
                arrays.append(np.frombuffer(array.raw(), np.uint8))
            return is_small

        pickler = _ReplyPickler(file := io.BytesIO(), 5, keep_in_band)
        pickler.senders_ids = self._senders_ids
        pickler.dump(reply)
        return PackedReply(file.getvalue(), arrays)


class _ReplyPickler(portable.Pickler):
    """Names a class that came from the main process, which a copy sent back would overwrite."""

    senders_ids: dict[int, int]  # the main process's `id` of each class, by the one here

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return reduced_array(value)
        if type(value) is torch.Tensor and is_plain(value):
            return reduced_tensor(value)
        if id(value) in self.senders_ids:
            return _sent_class, (self.senders_ids[id(value)],)
        return super().reducer_override(value)


def _sent_class(senders_id: int) -> type:
    return _sent_classes[senders_id]
