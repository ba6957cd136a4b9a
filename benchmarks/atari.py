"""``compress=`` on the frames of random play in six Atari games."""

import statistics
from collections.abc import Iterator

import gymnasium
import numpy as np
import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import in_turns
from benchmarks.results import Result, figure, listed, overhead, speedups

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest", "SpaceInvaders", "Qbert")
STEPS, FRAME_BYTES, BATCH = 20_000, 84 * 84, 32


def run() -> list[Result]:
    games = {game: _played(game) for game in GAMES}
    return [
        *_sizes(games),
        *(result for game in ("Pong", "Seaquest") for result in _speed(game, games[game])),
        _noise(),
        _turns(games["Seaquest"]),
    ]


def _played(game: str) -> TensorDict:
    buffer = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(STEPS))
    envs = gymnasium.make_vec(f"ale_py:ALE/{game}-v5", num_envs=1, stack_num=1)
    rng, actions = np.random.default_rng(0), envs.single_action_space.n
    collector = rbpipe.GymCollector(envs, seed=0)
    while len(buffer) < STEPS:
        collector.collect(buffer, STEPS - len(buffer), lambda _: rng.integers(actions, size=1))
    envs.close()
    return buffer[:].exclude("index", "row_id")


def _buffer(size: int, compress: bool) -> rbpipe.ReplayBuffer:
    storage = rbpipe.LazyTensorStorage(size, share_next=True, compress=["observation"] * compress)
    return rbpipe.ReplayBuffer(
        storage=storage, views=rbpipe.FrameStack("observation", 4), batch_size=BATCH
    )


def _filled(rows: TensorDict, compress: bool) -> rbpipe.ReplayBuffer:
    buffer = _buffer(len(rows), compress)
    for piece in rows.split(100):
        buffer.extend(piece)
    return buffer


def _sizes(games: dict[str, TensorDict]) -> Iterator[Result]:
    """Everything that the buffer holds counts: actions, flags, dictionaries and spare room."""
    sizes = {}
    for game, rows in games.items():
        buffer = _filled(rows, compress=True)
        if not (buffer[:].exclude("index", "row_id") == rows).all():
            raise AssertionError(f"{game} did not come back as it was written.")
        sizes[game] = buffer.stats()["bytes"] / len(rows)
    mean = statistics.mean(FRAME_BYTES / size for size in sizes.values())
    each = ", ".join(f"{game} {FRAME_BYTES / size:.0f}x" for game, size in sizes.items())
    yield "Atari, smaller than the raw frames by", f"{mean:.1f}x ({each})", ">= 20x", mean >= 20
    yield figure(
        "A million Atari steps, mean of the games", f"{statistics.mean(sizes.values()):.0f} MB"
    )


def _speed(game: str, rows: TensorDict) -> Iterator[Result]:
    buffers = {
        "rbpipe": _filled(rows, compress=True),
        "uncompressed": _filled(rows, compress=False),
    }
    plain = buffers["uncompressed"]
    # TorchRL compresses each row by itself, so its rows must hold their stacks.
    stacked = plain.read(torch.arange(2000)).exclude("index", "row_id")
    peer = torchrl.ReplayBuffer(
        storage=torchrl.CompressedListStorage(len(stacked)), batch_size=BATCH
    )
    peer.extend(stacked)
    samplers = {name: buffer.sample for name, buffer in buffers.items()}
    what, times = f"{game}: a stacked batch of 32", in_turns(samplers | {"TorchRL": peer.sample})
    yield overhead(what, times, "uncompressed", 4)
    yield from speedups(what, times, {"TorchRL": 3})
    steps = rows[:5000].to_dict()

    def adding(buffer: rbpipe.ReplayBuffer) -> Iterator[None]:
        each = [row.to_dict() for row in TensorDict(steps, [5000]).unbind(0)]
        while True:
            buffer.end_episodes()
            yield from map(buffer.add, each)

    adds = {name: adding(buffer).__next__ for name, buffer in buffers.items()}
    yield figure(f"{game}: adding a step", listed(in_turns(adds)))


def _noise() -> Result:
    buffer = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(STEPS, compress=["observation"]))
    for _ in range(3 * STEPS // 100):
        buffer.extend({"observation": torch.randint(256, (100, 84, 84), dtype=torch.uint8)})
    ratio = buffer.stats()["bytes"] / STEPS / FRAME_BYTES
    return "Noise, against its raw size", f"{ratio:.3f}x", "<= 1.05x", ratio <= 1.05


def _turns(rows: TensorDict) -> Result:
    buffer, sizes = _buffer(len(rows), compress=True), []
    for _ in range(11):
        buffer.end_episodes()
        for piece in rows.split(100):
            buffer.extend(piece)
        sizes.append(buffer.stats()["bytes"])
    ratio = max(sizes[1:]) / sizes[0]
    what = "The most memory in ten more turns of the ring, against the first"
    return what, f"{ratio:.2f}x", "<= 1.1x", ratio <= 1.1
