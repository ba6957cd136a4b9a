"""A replay buffer whose rows are spread over Ray actors."""

import importlib.util

if importlib.util.find_spec("ray") is None:
    raise ModuleNotFoundError(
        "RayReplayBuffer needs the package 'ray'. Install it with: pip install 'ray>=2.41'",
        name="ray",
    )

from rbpipe.ray.buffer import RayReplayBuffer

__all__ = ["RayReplayBuffer"]
