"""`rbpipe fit` and `rbpipe validate`: LightningCLI, with short messages for bad set-ups."""

import os
import sys
from typing import Any

import jsonargparse
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from rbpipe.cli.config_text import load_config, spell_out_option
from rbpipe.cli.messages import describe
from rbpipe.cli.terminal import quiet_on_closed_pipe
from rbpipe.integrations.lightning import ReplayDataModule


def run(arguments: list[str]) -> None:
    jsonargparse.set_loader("rbpipe", load_config, exceptions=(yaml.YAMLError,))
    parser_options = {"parser_mode": "rbpipe", "exit_on_error": False}
    progress = _Progress()
    try:
        _ReplayCLI(
            datamodule_class=ReplayDataModule,
            args=[spell_out_option(argument) for argument in arguments],
            trainer_defaults={"callbacks": [progress]},
            parser_kwargs={"prog": "rbpipe", **parser_options},
            auto_configure_optimizers=False,
        )
    except Exception as error:
        # Until a batch has gone through, the config is the likely cause. Later it is not.
        if progress.finished_a_batch or os.environ.get("RBPIPE_TRACEBACK") == "1":
            raise
        print(f"rbpipe: error: {describe(error)}", file=sys.stderr)
        raise SystemExit(2) from None


class _ReplayCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] for name in ("fit", "validate")}

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Unlike its parent, does not warn that `sys.argv` holds arguments too."""
        with quiet_on_closed_pipe():  # --help and --print_config print from here
            self.config = parser.parse_args(args)  # type: ignore[arg-type]


class _Progress(Callback):
    finished_a_batch = False

    def on_train_batch_end(self, *_: Any) -> None:
        self.finished_a_batch = True
