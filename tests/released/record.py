"""Records a new format's fixtures: ``python -m tests.released.record FOLDER``.

Run it once, with that release's package. Each scenario leaves a checkpoint, and an entry in
``expected.json``. That is taken from the run that saved, so no fault of a load can get into it.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

import torch

import rbpipe
from tests.ranks import on_two_ranks
from tests.released import buffers, fits, layer, scenarios


def _state_saver(path):
    return lambda state: torch.save(state, f"{path}.pt")


def _buffer_saver(path, as_folder, as_state):
    def save(buffer):
        if as_folder:
            buffer.dumps(path)
        if as_state:
            _state_saver(path)(buffer.state_dict())

    return save


def _record_position(path, make, keywords, scratch=None):
    wrap = functools.partial(rbpipe.ReplayLoader, **keywords)
    return buffers.run_loader(lambda: make(scratch), wrap, _state_saver(path))


def _record_rank(rank, folder):
    return {
        f"{name}-{rank}": _record_position(folder / f"{name}-{rank}", *scenario)
        for name, scenario in scenarios.ON_TWO_RANKS.items()
    }


def record(folder, scratch):
    expected = {}
    for name, scenario in scenarios.POSITIONS.items():
        (scratch / name).mkdir()
        expected[name] = _record_position(folder / name, *scenario, scratch / name)
    for name, wrap in scenarios.TORCHDATA.items():
        expected[name] = buffers.run_loader(scenarios.in_epochs, wrap, _state_saver(folder / name))
    for own in on_two_ranks(_record_rank, folder):
        expected |= own
    for name, fit in (fits.FITS | fits.ADDED_IN_FORMAT_2).items():
        expected[name] = fits.run_fit(fit, folder / f"{name}.ckpt", scratch)
    for name in layer.LAYER:
        expected[name] = layer.run_layer(name, _buffer_saver(folder / name, True, True))
    for name, whole in (scenarios.WHOLE | scenarios.ADDED_IN_FORMAT_2 | scenarios.ON_RAY).items():
        in_folder = name in scenarios.IN_FOLDERS
        save = _buffer_saver(folder / name, in_folder, not in_folder)
        expected[name] = buffers.run_whole(whole, save)
    write_expected(folder, expected)


def write_expected(folder, expected):
    lines = (
        f"{json.dumps(name)}: {json.dumps(own, separators=(',', ':'))}"
        for name, own in expected.items()
    )
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).mkdir(parents=True)
        record(Path(sys.argv[1]), Path(scratch))
