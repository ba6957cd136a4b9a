"""Writers of small robot datasets. A state is (episode, step), and an action its negative."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

LENGTHS, CAMERA, TASKS = (20, 12, 30), "observation.images.top", ["pick", "lege es hin"]
CODECS = {
    "h264": ("libx264", {"g": "6", "bf": "2"}),
    "open groups": (
        "libx264",
        {"x264-params": "keyint=6:open-gop=1:bframes=3:b-adapt=0:scenecut=0"},
    ),
    "hevc": ("libx265", {"x265-params": "keyint=8:log-level=none:pools=none:frame-threads=1"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
}


def states(episode, length):
    return np.float32([(episode, step) for step in range(length)]).reshape(length, 2)


def all_states(episodes=range(3), lengths=LENGTHS):
    return np.concatenate([states(number, lengths[number]) for number in episodes])


def screens(episode, length, height=64, width=80):
    """No two are alike, and each is smooth enough for any codec."""
    y, x, t = np.arange(height)[:, None], np.arange(width), np.arange(length)[:, None, None]
    channels = np.broadcast_arrays(2 * x + 3 * t, 2 * y + 40 * episode, 8 * t + 0 * x)
    return (np.stack(channels, axis=-1) % 256).astype(np.uint8)


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(data := io.BytesIO(), kind)
    return data.getvalue()


def write_video(path, frames, fps, codec="h264", first_stamp=0, **container_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(CODECS[codec][0], rate=fps, options=CODECS[codec][1])
        stream.height, stream.width = frames[0].shape[:2]
        for stamp, pixels in enumerate(frames, first_stamp):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def decoded_in_order(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def _write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def _vectors(values):
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _episode_table(number, length, first, fps, camera, more):
    step = np.arange(length)
    columns = {
        "observation.state": _vectors(states(number, length)),
        "action": _vectors(-states(number, length)),
        "timestamp": np.float32(step / fps),
        "frame_index": step,
        "episode_index": np.full(length, number),
        "index": first + step,
        "task_index": np.full(length, number % 2),
    }
    if camera == "image":
        columns[CAMERA] = [{"bytes": encoded(s), "path": "x.png"} for s in screens(number, length)]
    return pa.table(columns | more(number, length))


def _feature(column):
    is_vector = pa.types.is_fixed_size_list(column.type)
    kind = column.type.value_type if is_vector else column.type
    dtype = {"float": "float32", "double": "float64"}.get(str(kind), str(kind))
    return {"dtype": dtype, "shape": [column.type.list_size if is_vector else 1], "names": None}


def write_lerobot(
    folder,
    version="v3.0",
    lengths=LENGTHS,
    camera="video",
    codec="h264",
    more=lambda number, length: {},
    per_file=2,
    fps=10,
    first_stamp=0,
    frames=screens,
):
    """``more`` gives an episode's further columns. ``camera`` is "video", "image" or None."""
    folder, firsts = Path(folder), np.cumsum([0, *lengths]).tolist()
    (folder / "meta").mkdir(parents=True)
    tables = [
        _episode_table(n, size, firsts[n], fps, camera, more) for n, size in enumerate(lengths)
    ]
    features = {column.name: _feature(column) for column in tables[0].schema}
    if camera:
        shape, names = list(frames(0, 1).shape[1:]), ["height", "width", "channels"]
        features[CAMERA] = {"dtype": camera, "shape": shape, "names": names}
    info = {"codebase_version": version, "fps": fps, "features": features, "chunks_size": 2}
    info |= {"total_episodes": len(lengths), "total_frames": firsts[-1], "total_tasks": 2}
    info |= {
        "splits": {"train": f"0:{len(lengths) - 1}", "val": f"{len(lengths) - 1}:{len(lengths)}"}
    }
    if version == "v3.0":
        place = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info |= {
            "data_path": f"data/{place}.parquet",
            "video_path": f"videos/{{video_key}}/{place}.mp4",
        }
        tasks = pa.table({"task_index": [0, 1], "__index_level_0__": TASKS})
        _write_table(folder / "meta/tasks.parquet", tasks)
    else:
        chunk, name, per_file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}", 1
        info["data_path"] = f"data/{chunk}/{name}.parquet"
        info["video_path"] = f"videos/{chunk}/{{video_key}}/{name}.mp4"
        _write_lines(
            folder / "meta/tasks.jsonl", [{"task_index": n, "task": t} for n, t in enumerate(TASKS)]
        )
        lines = [{"episode_index": n, "length": length} for n, length in enumerate(lengths)]
        _write_lines(folder / "meta/episodes.jsonl", lines)
    (folder / "meta/info.json").write_text(json.dumps(info))
    for file, first in enumerate(range(0, len(lengths), per_file)):
        numbers = range(first, min(first + per_file, len(lengths)))
        where = {"chunk_index": file // 2, "file_index": file % 2}
        known = where | {"episode_index": first, "episode_chunk": first // 2, "video_key": CAMERA}
        table = pa.concat_tables([tables[number] for number in numbers])
        _write_table(folder / info["data_path"].format(**known), table)
        if camera == "video":
            shown = np.concatenate([frames(number, lengths[number]) for number in numbers])
            write_video(folder / info["video_path"].format(**known), shown, fps, codec, first_stamp)
        if version == "v3.0":
            lines = [
                _episode_line(n, firsts, where, first_stamp - firsts[first], fps) for n in numbers
            ]
            name = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
            _write_table(folder / name.format(**where), pa.Table.from_pylist(lines))
    return folder


def _episode_line(number, firsts, where, shift, fps):
    start, stop = firsts[number : number + 2]
    times = {"from_timestamp": (start + shift) / fps, "to_timestamp": (stop + shift) / fps}
    line = {"episode_index": number, "length": stop - start, "tasks": [TASKS[number % 2]]}
    line |= {"dataset_from_index": start, "dataset_to_index": stop}
    line |= {f"data/{name}": value for name, value in where.items()}
    return line | {f"videos/{CAMERA}/{name}": value for name, value in (where | times).items()}


def _write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def edit_info(folder, **changes):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def videos_of(folder):
    return sorted(folder.rglob("*.mp4"))


def all_frames(folder):
    return np.concatenate(list(map(decoded_in_order, videos_of(folder))))
