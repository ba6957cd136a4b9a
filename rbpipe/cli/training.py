"""`rbpipe fit` and `rbpipe validate`, which are LightningCLI's."""

import jsonargparse
import yaml
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from rbpipe.cli.configs import load_config, spell_out_count
from rbpipe.integrations.lightning import ReplayDataModule


def run(arguments: list[str]) -> None:
    jsonargparse.set_loader("rbpipe", load_config, exceptions=(yaml.YAMLError,))
    # The usual line of usage lists each of the trainer's options above every error.
    usages = {name: {"usage": "%(prog)s [options]"} for name in _ReplayCLI.subcommands()}
    _ReplayCLI(
        datamodule_class=ReplayDataModule,
        args=[spell_out_count(argument) for argument in arguments],
        parser_kwargs={"prog": "rbpipe", "parser_mode": "rbpipe", **usages},
        auto_configure_optimizers=False,
    )


class _ReplayCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] for name in ("fit", "validate")}

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Unlike its parent, does not warn that `sys.argv` holds arguments too."""
        self.config = parser.parse_args(args)  # type: ignore[arg-type]
