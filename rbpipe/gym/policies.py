"""How a policy is called, and what it may return."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from rbpipe.arguments import Key, spell
from rbpipe.gym.spaces import Fields, map_leaves, to_actions, to_numpy

Policy = Callable[..., Any]

COLLECTORS_KEYS = ("observation", "action", "next", "info", "recurrent_state")


def takes_info(policy: Policy) -> bool:
    function = policy.forward if isinstance(policy, nn.Module) else policy
    try:
        return "info" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


@contextmanager
def frozen_statistics(policy: Policy | None) -> Iterator[None]:
    """Layers such as batch norm go to eval mode. The others stay, as policies explore by it."""
    layers = [
        layer
        for module in _modules_of(policy, depth=2)
        for layer in module.modules()
        if layer.training and hasattr(layer, "running_mean") and not list(layer.children())
    ]
    try:
        for layer in layers:
            layer.eval()
        yield
    finally:
        for layer in layers:
            layer.train()


def _modules_of(value: Any, depth: int) -> set[nn.Module]:
    """Those that a policy is, belongs to or names, directly or through one other object."""
    value = value.__self__ if inspect.ismethod(value) else value
    if isinstance(value, nn.Module):
        return {value}
    if not depth or inspect.ismodule(value) or inspect.isclass(value):
        return set()
    parts = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, partial):
        parts += [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        parts += [*map(value.__globals__.get, value.__code__.co_names), *(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                parts.append(cell.cell_contents)
    return {module for part in parts for module in _modules_of(part, depth - 1)}


def to_decision(space: spaces.Space, output: Any, num_envs: int) -> tuple[Any, dict[str, Fields]]:
    """The actions, and the other fields if ``output`` is a dict that has them as ``"action"``."""
    if not isinstance(output, Mapping) or _is_action(space, output):
        try:
            return to_actions(space, output, num_envs), {}
        except ValueError as error:
            if not isinstance(output, tuple) or isinstance(space, spaces.Tuple):
                raise
            raise ValueError(
                f"The policy returned a tuple that is no batch of actions of the space {space}. To "
                'store more, return a dict such as {"action": ..., "log_prob": ...}. For a '
                "recurrent state, set state_shape."
            ) from error
    extras = dict(output.items())
    if "action" not in extras:
        raise ValueError(
            f"The policy returned a dict with the keys {list(extras)}, which is no action of the "
            f'space {space}. Return the actions, or a dict that has them as "action".'
        )
    actions = to_actions(space, extras.pop("action"), num_envs)
    if taken := [name for name in COLLECTORS_KEYS if name in extras]:
        raise ValueError(
            f"The policy returned {taken[0]!r}, which the collector itself writes. Give that "
            "field another name, or leave it out."
        )
    return actions, _to_fields(extras, (), num_envs)


def to_state(returned: Any, given: Fields) -> Fields:
    """The recurrent state that a policy returned, as fields like those that it was given."""
    if isinstance(returned, tuple | list):
        state: Fields = {str(at): to_numpy(part) for at, part in enumerate(returned)}
        if not isinstance(given, dict) and len({part.shape for part in state.values()}) == 1:
            return to_state(np.stack(list(state.values()), axis=1), given)
    else:
        state = to_numpy(returned)
    if (shape := map_leaves(np.shape, state)) != (wanted := map_leaves(np.shape, given)):
        raise ValueError(
            f"The policy returned a state of shape {shape}, but was given {wanted}. Set "
            "state_shape to one environment's state, such as [64], or [[64], [64]] for a pair."
        )
    return map_leaves(lambda part: part.astype(np.float32), state)


def _is_action(space: spaces.Space, output: Any) -> bool:
    """Judged by the whole nesting, since a Dict space can have an "action" of its own."""
    if not isinstance(output, Mapping):
        return not isinstance(space, spaces.Dict)
    names = set(output.keys())
    if isinstance(space, spaces.Dict):
        return all(key in names and _is_action(part, output[key]) for key, part in space.items())
    return isinstance(space, spaces.Tuple) and names.issuperset(range(len(space)))


def _to_fields(value: Any, key: Key, num_envs: int) -> Fields:
    if isinstance(value, Mapping):
        if odd := [name for name in value.keys() if not isinstance(name, str)]:  # noqa: SIM118
            raise TypeError(
                f"The policy returned the key {odd[0]!r}. Name its fields by strings, and nest "
                "them in dicts."
            )
        return {name: _to_fields(part, (*key, name), num_envs) for name, part in value.items()}
    array = to_numpy(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The policy returned {spell(key)} as {type(value).__name__}, which cannot be stored. "
            "Return a tensor or an array of numbers, or a dict of those."
        )
    if array.shape[:1] != (num_envs,):
        raise ValueError(
            f"The policy returned {spell(key)} of shape {list(array.shape)}, for {num_envs} "
            "environment(s). Return one value per observation, along the first axis."
        )
    return array.copy()  # a rollout keeps it, and the policy may reuse its tensor
