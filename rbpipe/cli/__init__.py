"""The `rbpipe` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

_DEMO_CONFIG = Path(__file__).with_name("demo.yaml")
_COMMANDS = {
    "demo": "train DQN on CartPole; takes the options of fit",
    "fit": "train the model that --config FILE describes",
    "validate": "run a model on its validation data",
    "inspect": "describe a dataset",
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="rbpipe", epilog="Each command has its own --help.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command, options = parser.parse_args(arguments[:1]).command, arguments[1:]

    # Imported late, since Lightning takes seconds to load and `inspect` does not need it.
    if command == "inspect":
        from rbpipe.cli import inspecting

        inspecting.main(options)
        return

    import torch

    from rbpipe.cli import training

    if command == "demo":
        # The network is too small to gain from threads, and their number could change its sums.
        torch.set_num_threads(1)
        command, options = "fit", ["--config", str(_DEMO_CONFIG), *options]
    training.run([command, *options])
