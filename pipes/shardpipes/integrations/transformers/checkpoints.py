"""The loader's state in a Trainer's checkpoint (see docs/reference/trainers.md)."""

import json
import zipfile
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shardpipes.errors import StateError
from shardpipes.loader.data_loader import DataLoader
from shardpipes.state.header import saved_fields

NAME = "shardpipes_state.json"
FORMAT = 1
# The files that transformers writes with `torch.save`, which makes zip archives.
_ARCHIVES = "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth"
_RESTART_ADVICE = (
    "To restart the data from its beginning, which repeats samples, set ignore_data_skip=True."
)


def write(folder: Path, state: dict[str, Any], entries: dict[str, Any]) -> None:
    saved = {"format": FORMAT, "loader": state, **entries}
    folder.mkdir(parents=True, exist_ok=True)
    # Replace the file atomically: the Trainer saves into a folder twice if a step ends an epoch.
    partial = folder / f"{NAME}.partial"
    partial.write_text(json.dumps(saved, indent=2) + "\n")
    partial.replace(folder / NAME)


def last_finished(output_dir: str, *, on_each_node: bool) -> str | None:
    """The last checkpoint that no kill has left unfinished.

    With `on_each_node`, a kill may leave other checkpoints on each node's disk, so the ranks choose
    one that all have. All ranks must then call this.
    """
    folders = {
        int(step): folder
        for folder in Path(output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*")
        if (step := folder.name.partition("-")[2]).isdecimal()
    }
    steps = (step for step in sorted(folders, reverse=True) if _is_finished(folders[step]))
    if on_each_node:
        last = max(set.intersection(*gather_object([set(steps)])), default=None)
    else:
        last = next(steps, None)
    return None if last is None else str(folders[last])


def _is_finished(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    # Rank 0 writes that file last, but it does not wait for the other ranks' files, and a second
    # save into the folder finds it there already.
    return all(zipfile.is_zipfile(path) for name in _ARCHIVES for path in folder.glob(name))


def restore(folder: Path, loader: DataLoader[Any], *, allow_changes: bool) -> None:
    """Load the state in `folder` into `loader`."""
    state = _read(path := folder / NAME)
    try:
        loader.load_state_dict(state, allow_changes)
    except StateError as error:
        # Name the Trainer's argument, since its users don't call `load_state_dict`.
        message = str(error).replace(
            "load_state_dict(state, ", "train(resume_from_checkpoint=..., "
        )
        raise StateError(f"{path}: {message.rstrip('.')}. {_RESTART_ADVICE}") from None


def saved_entry(folder: Path, name: str) -> Any:
    """Another entry of a file that `restore` has loaded, or None if it has no such entry."""
    return json.loads((folder / NAME).read_bytes()).get(name)


def predates_shuffling(folder: Path) -> bool:
    """Whether the run began under release 0.1.0, whose Trainer left a pipe's order alone."""
    try:
        return bool(saved_fields(_read(folder / NAME))["order_format"] < 3)
    except StateError:
        return False  # `restore` reports what is wrong with the file.


def _read(path: Path) -> Any:
    try:
        saved = json.loads(path.read_bytes())
        if (format := saved["format"]) == FORMAT:
            return saved["loader"]
    except FileNotFoundError:
        raise StateError(
            f"{path.parent} has no {NAME}, so it does not say which samples were trained on. "
            f"Only shardpipes' Trainer writes that file, when it trains on a pipe. "
            + _RESTART_ADVICE
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise StateError(f"{path} is damaged: {error!r}. {_RESTART_ADVICE}") from None
    raise StateError(
        f"{path} has format {format!r}, and this version of shardpipes reads format {FORMAT}; "
        "upgrade shardpipes"
    )
