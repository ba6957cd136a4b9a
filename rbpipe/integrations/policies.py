"""How a policy is called, and what it may return."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import spaces

from rbpipe.arguments import Key, spell
from rbpipe.integrations.spaces import Fields, to_actions, to_numpy

Policy = Callable[..., Any]

_COLLECTORS_KEYS = ("observation", "next", "info", "recurrent_state")


class Decision(NamedTuple):
    actions: Any  # as a vector environment takes them
    extras: dict[str, Fields]  # what the policy adds to the rows


def takes_info(policy: Policy) -> bool:
    function = policy.forward if isinstance(policy, torch.nn.Module) else policy
    try:
        return "info" in inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return False


def to_decision(space: spaces.Space, output: Any, num_envs: int) -> Decision:
    """``output`` is the actions, or a dict that has them as ``"action"`` beside other fields."""
    if not isinstance(output, Mapping) or _is_action(space, output):
        try:
            return Decision(to_actions(space, output, num_envs), {})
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
    if taken := [name for name in _COLLECTORS_KEYS if name in extras]:
        raise ValueError(
            f"The policy returned {taken[0]!r}, which the collector itself writes. Give that "
            "field another name, or leave it out."
        )
    return Decision(actions, _to_fields(extras, (), num_envs))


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
    return array
