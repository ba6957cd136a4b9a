"""Calls on full buffers of flashbax and Stable-Baselines3, each at its best."""

import os
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import ReplayBuffer
from tensordict import TensorDict

from benchmarks.measure import Job
from benchmarks.workloads import BATCH, ROWS, as_cpprb


def sb3_sample(rows: TensorDict) -> Job:
    columns = as_cpprb(rows.repeat(ROWS // len(rows)))
    spaces = (Box(-np.inf, np.inf, columns[key].shape[1:]) for key in ("observation", "action"))
    buffer = ReplayBuffer(ROWS, *spaces, device="cpu", handle_timeout_termination=False)
    stored = {
        "observation": buffer.observations,
        "next_observation": buffer.next_observations,
        "action": buffer.actions,
        "next_reward": buffer.rewards,
        "next_terminated": buffer.dones,
    }
    for key, array in stored.items():  # a million calls of its `add` would take a minute
        array[:] = columns[key].reshape(array.shape)
    buffer.timeouts[:], buffer.full = 0, True
    return partial(buffer.sample, BATCH)


def flashbax_sample(rows: TensorDict, priorities: torch.Tensor | None = None) -> Job:
    """One jitted call, which also splits its key and sets any priorities. It gives JAX arrays."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PJRT_NPROC"] = "1"  # its threads
    import flashbax
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    kind = (
        flashbax.make_item_buffer if priorities is None else flashbax.make_prioritised_item_buffer
    )
    buffer, columns = kind(ROWS, BATCH, BATCH, add_batches=True), as_cpprb(rows)
    state = buffer.init({key: jax.numpy.asarray(column[0]) for key, column in columns.items()})
    add = jax.jit(buffer.add, donate_argnums=0)
    for _ in range(ROWS // len(rows)):
        state = add(state, columns)
    key, values = jax.random.key(0), None if priorities is None else jax.numpy.array(priorities)

    @jax.jit
    def sample(state: Any, key: Any) -> Any:
        key, own = jax.random.split(key)
        return key, buffer.sample(state, own)

    @partial(jax.jit, donate_argnums=0)
    def sample_and_update(state: Any, key: Any, values: Any) -> Any:
        key, batch = sample(state, key)
        return buffer.set_priorities(state, batch.indices, values), key, batch

    def job() -> None:
        nonlocal state, key
        if values is None:
            key, batch = sample(state, key)
        else:
            state, key, batch = sample_and_update(state, key, values)
        batch.experience["observation"].block_until_ready()

    return job
