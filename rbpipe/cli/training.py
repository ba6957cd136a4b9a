"""`rbpipe fit` and `rbpipe validate`, which are LightningCLI's."""

import jsonargparse
import numpy as np
import yaml
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from rbpipe.cli.configs import load_config, spell_out_count
from rbpipe.integrations.lightning import ReplayDataModule


def run(arguments: list[str]) -> None:
    jsonargparse.set_loader("rbpipe", load_config, exceptions=(yaml.YAMLError,))
    # Gymnasium's wrappers, such as RescaleAction, give their numbers NumPy's types.
    jsonargparse.typing.register_type(np.floating, float, float)
    jsonargparse.typing.register_type(np.ndarray, np.ndarray.tolist, _numbers)
    # The usual line of usage lists each of the trainer's options above every error.
    usages = {name: {"usage": "%(prog)s [options]"} for name in _ReplayCLI.subcommands()}
    _ReplayCLI(
        datamodule_class=ReplayDataModule,
        args=[spell_out_count(argument) for argument in arguments],
        parser_kwargs={"prog": "rbpipe", "parser_mode": "rbpipe", **usages},
        auto_configure_optimizers=False,
    )


def _numbers(values: object) -> np.ndarray:
    array = np.array(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Expected a list of numbers, not {values!r}.")
    return array


class _ReplayCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: LightningCLI.subcommands()[name] for name in ("fit", "validate")}

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Unlike its parent, does not warn that `sys.argv` holds arguments too."""
        self.config = parser.parse_args(args)  # type: ignore[arg-type]
