"""Records a release's fixtures: ``python -m tests.released.record FOLDER``.

Run it once, with that release's package. Each scenario leaves a checkpoint, and in
``batches.json`` the batches before the save and after it.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from tests.ranks import on_two_ranks
from tests.released import scenarios


def _saver(path):
    return lambda state: torch.save(state, f"{path}.pt")


def _record_whole(folder, name, scenario):
    def save(buffer):
        if name in scenarios.IN_FOLDERS:
            buffer.dumps(folder / name)
        else:
            _saver(folder / name)(buffer.state_dict())

    return scenarios.run_whole(scenario, save)


def _record_rank(rank, folder):
    return {
        f"{name}-{rank}": scenarios.run_loader(
            make(None), keywords, _saver(folder / f"{name}-{rank}")
        )
        for name, (make, keywords) in scenarios.ON_TWO_RANKS.items()
    }


def record(folder):
    folder.mkdir(parents=True)
    batches = {}
    for name, (make, keywords) in scenarios.POSITIONS.items():
        with tempfile.TemporaryDirectory() as scratch:
            buffer = make(Path(scratch))
            batches[name] = scenarios.run_loader(buffer, keywords, _saver(folder / name))
    for name, wrap in scenarios.TORCHDATA.items():
        batches[name] = scenarios.run_torchdata(wrap, _saver(folder / name))
    for own in on_two_ranks(_record_rank, folder):
        batches |= own
    for name, scenario in (scenarios.WHOLE | scenarios.ON_RAY).items():
        batches[name] = _record_whole(folder, name, scenario)
    lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in batches.items())
    (folder / "batches.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
