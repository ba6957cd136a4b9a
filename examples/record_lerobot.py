"""Records a toy robot as a LeRobot v2.1 folder, for configs/chunking_lerobot.yaml.

A green gripper moves to a red target. The state says where the gripper is, and only the camera
shows the target. Needs `pip install av pyarrow`.
"""

import argparse
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS, STEPS, SIDE, TASK, CAMERA = 10, 20, 64, "Reach the red dot.", "observation.images.top"
DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def picture(gripper, target):
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2), axis=-1)
    red, green = (np.exp(-np.square(grid - dot).sum(-1) / 0.02) for dot in (target, gripper))
    return np.uint8(255 * np.stack([red, green, 0 * red], axis=-1))


def record(folder, number):
    start, target = np.random.default_rng(number).uniform(-0.8, 0.8, (2, 2))
    step = np.arange(STEPS)
    states = np.float32(target + (start - target) * 0.9 ** step[:, None])
    actions = np.float32(0.1 * (target - states))
    names = {"episode_chunk": number // 1000, "episode_index": number, "video_key": CAMERA}
    data, video = (folder / template.format(**names) for template in (DATA, VIDEO))
    for path in (data, video):
        path.parent.mkdir(parents=True, exist_ok=True)
    columns = {
        "observation.state": pa.FixedSizeListArray.from_arrays(states.ravel(), 2),
        "action": pa.FixedSizeListArray.from_arrays(actions.ravel(), 2),
        "timestamp": np.float32(step / FPS),
        "frame_index": step,
        "episode_index": np.full(STEPS, number),
        "index": number * STEPS + step,
        "task_index": np.zeros(STEPS, np.int64),
    }
    pq.write_table(pa.table(columns), data)
    with av.open(str(video), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"g": "2"})
        stream.width = stream.height = SIDE
        for state in states:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(state, target))))
        container.mux(stream.encode())


def describe(folder, episodes):
    types = {"observation.state": ("float32", [2]), "action": ("float32", [2])}
    types |= {CAMERA: ("video", [SIDE, SIDE, 3]), "timestamp": ("float32", [1])}
    types |= dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], ("int64", [1]))
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000}
    info |= {"total_episodes": episodes, "data_path": DATA, "video_path": VIDEO}
    info["features"] = {
        name: {"dtype": kind, "shape": shape} for name, (kind, shape) in types.items()
    }
    lines = ({"episode_index": n, "tasks": [TASK], "length": STEPS} for n in range(episodes))
    (folder / "meta").mkdir()
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": TASK}))
    (folder / "meta/info.json").write_text(json.dumps(info, indent=2))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/reach"))
    parser.add_argument("--brief", action="store_true", help="10 episodes, and not 300")
    arguments = parser.parse_args(argv)
    if arguments.out.exists():
        parser.error(f"--out must name a new folder, and {arguments.out} exists")
    episodes = 10 if arguments.brief else 300
    for number in range(episodes):
        record(arguments.out, number)
    describe(arguments.out, episodes)
    print(f"{arguments.out}: {episodes} episodes of {STEPS} steps")


if __name__ == "__main__":
    main()
