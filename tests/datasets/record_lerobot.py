"""Write tests/fixtures/lerobot_v3 with LeRobot's own code, and record what it reads from there.

It needs lerobot 0.4.4, which is no dependency of the tests:

    HF_HUB_OFFLINE=1 python tests/datasets/record_lerobot.py
"""

import shutil
from pathlib import Path

import numpy as np

FIXTURE = Path(__file__).parents[1] / "fixtures" / "lerobot_v3"
FPS = 30
EPISODES = [(5, "lift the cube"), (2, "öffne die Tür"), (7, "lift the cube"), (4, "wave")]
WINDOWS = {
    "action": [0, 1, 2, 3],
    "observation.state": [-1, 0],
    "observation.images.top": [2, -3, 0],
    "observation.images.wrist": [-1, 0],
}
FEATURES = {
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
    "observation.touch": {"dtype": "float32", "shape": (2, 2), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    **{
        f"observation.images.{camera}": {"dtype": dtype, "shape": shape, "names": list("hwc")}
        for camera, dtype, shape in [
            ("top", "video", (32, 48, 3)),
            ("side", "video", (32, 32, 3)),
            ("wrist", "image", (6, 8, 3)),
        ]
    },
}


def picture(index, shape):
    """A colour of its own for each frame, with a bright corner."""
    pixels = np.full(shape, (20 + 13 * index, 230 - 11 * index, 4 * shape[1]), np.uint8)
    pixels[: shape[0] // 2, : shape[1] // 2] = 240
    return pixels


def record(dataset_class):
    shutil.rmtree(FIXTURE, ignore_errors=True)
    root, index = FIXTURE / "arm", 0
    dataset = dataset_class.create("tests/arm", FPS, FEATURES, root=root)
    for episode, (length, task) in enumerate(EPISODES):
        # The third episode begins new files of data and of video.
        size = 1e-6 if episode == 2 else 100
        dataset.meta.update_chunk_settings(data_files_size_in_mb=size, video_files_size_in_mb=size)
        for step in range(length):
            frame = {"task": task, "next.done": np.array([step == length - 1])}
            for name, feature in FEATURES.items():
                shape = feature["shape"]
                if feature["dtype"] == "float32":
                    frame[name] = np.arange(np.prod(shape), dtype="f4").reshape(shape) / 8 + index
                elif feature["dtype"] != "bool":
                    frame[name] = picture(index, shape)
            dataset.add_frame(frame)
            index += 1
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()

    seconds = {name: [step / FPS for step in steps] for name, steps in WINDOWS.items()}
    dataset = dataset_class("tests/arm", root, delta_timestamps=seconds, video_backend="pyav")
    items = [dataset[index] for index in range(len(dataset))]
    columns = {name: np.stack([np.asarray(item[name]) for item in items]) for name in items[0]}
    for camera in dataset.meta.camera_keys:
        columns[camera] = (255 * columns[camera]).round().astype(np.uint8)
    np.savez_compressed(FIXTURE / "items.npz", **columns)


if __name__ == "__main__":
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    record(LeRobotDataset)
