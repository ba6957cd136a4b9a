"""TorchRL's arguments: those that change no result, and those honoured only at their defaults."""

from collections.abc import Sequence
from typing import Any

SLICE_END = ("collector", "slice_end")
HINTS = {
    *("compilable", "delayed_init", "sync", "sampler_device"),  # of buffers
    *("consolidated", "cleanup_memmap", "existsok", "auto_cleanup", "compression_level"),
    *("compile", "cache_values", "use_gpu", "step_key"),  # of slice samplers
}
HONOURED_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("sample_unit", "checkpointer", "ends", "trajectories"), (None,)),
    **dict.fromkeys(("compression_fn", "decompression_fn"), (None,)),
    **dict.fromkeys(("service_backend_options", "transport_options"), (None, {})),
    **dict.fromkeys(("fragmented", "track_generations", "use_ray_service"), (False,)),
    "service_backend": ("direct", None),
    "transport": ("auto", "direct"),
    "stack_dim": (0,),
    "span": (False, (False, False)),
    "slice_end_key": (SLICE_END,),
    "time_dim_name": ("time",),
}


def check_options(owner: object, options: dict[str, Any]) -> None:
    """Of the keywords that a constructor has no use for, let pass those that ask for nothing."""
    for name in options.keys() - HINTS:
        if name not in HONOURED_VALUES:
            raise TypeError(f"{type(owner).__name__} takes no argument {name!r}.")
        refuse(owner, name, nested_key(options[name]), *HONOURED_VALUES[name])


def refuse(owner: object, name: str, value: Any, *honoured: Any) -> None:
    if getattr(value, "ndim", 0) or value not in honoured:
        raise NotImplementedError(
            f"rbpipe.torchrl's {type(owner).__name__} cannot honour {name}={value!r}. Leave it "
            "out, or see docs/migrating.md for what takes its place."
        )


def nested_key(key: Any) -> Any:
    """Hydra gives a nested key as a list."""
    return tuple(key) if isinstance(key, Sequence) and not isinstance(key, str) else key


def made(part: Any) -> Any:
    """TorchRL also takes a function that makes a storage, a sampler or a writer."""
    return part() if callable(part) else part


def checked_reduction(reduction: str) -> str:
    if reduction not in ("max", "min", "mean", "median", "sum"):
        raise ValueError(f"reduction is max, min, mean, median or sum, not {reduction!r}.")
    return reduction


def reduced(values: Any, leading: int, reduction: str) -> Any:
    """One number for each place along the ``leading`` axes of a tensor."""
    values = values.reshape(*values.shape[:leading], -1)
    if values.shape[-1] == 1:
        return values[..., 0]
    result = getattr(values.float() if reduction == "mean" else values, reduction)(dim=-1)
    return result[0] if isinstance(result, tuple) else result
