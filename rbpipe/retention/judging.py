"""Asking the rules about new rows, and checking what they say."""

from typing import Any

import numpy as np
import xxhash

from rbpipe.arguments import listed, spell
from rbpipe.kernels.retention import LAST_VERSION, NAME, TERMS, USES, WORTH, WORTH_REST
from rbpipe.retention.leases import UNLIMITED
from rbpipe.retention.policy import Policy
from rbpipe.retention.rules import NewRows, Retention, keys_of
from rbpipe.rows.convert import on_host


def terms_of(new: NewRows, policy: Policy, rng: np.random.Generator) -> np.ndarray:
    """The first lines of the book for these rows."""
    lines = np.zeros((TERMS, len(new)), np.int64)
    lines[LAST_VERSION], lines[USES] = UNLIMITED, 1 if policy.is_queue else UNLIMITED
    if rule := policy.worth:
        worth = _asked(rule, "worth", new, rng)
        if worth.dtype.kind in "iu" and worth.itemsize == 8:  # a float would round it
            lines[WORTH_REST] = rest = _beyond_a_float(worth)
            worth = worth - rest
        bits = (worth.astype(np.float64) + 0.0).view(np.int64)
        lines[WORTH] = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)  # in the same order
    for line, hook, rule in (
        (USES, "uses", policy.uses),
        (LAST_VERSION, "last_version", policy.last_version),
    ):
        if rule is not None:
            lines[line] = np.floor(
                _asked(rule, hook, new).astype(float).clip(-UNLIMITED, UNLIMITED)
            )
    if policy.groups:
        lines[NAME] = _names(new.for_the("GroupSampler"), policy.groups.key)
    return lines


def _asked(rule: Retention, hook: str, new: NewRows, *more: Any) -> np.ndarray:
    name = type(rule).__name__
    values = on_host(getattr(rule, hook)(new.for_the(name), *more))
    if values.dtype.kind not in "biuf" or values.size not in (len(new), values.ndim == 0):
        raise ValueError(
            f"{name}.{hook} must give one number for each of {len(new)} rows, and gave "
            f"{values.dtype}{list(values.shape)}{_fields(rule)}. Nothing was written."
        )
    values = values.ravel()
    if np.isnan(values).any():
        raise ValueError(
            f"{name} got NaN{_fields(rule)} for row {np.isnan(values).argmax()} of this write, so "
            "it cannot place that row. Nothing was written. Leave it out, or give it a number."
        )
    return values


def _beyond_a_float(integers: np.ndarray) -> np.ndarray:
    """The last bits of those that are too large for a float64 to be exact."""
    return (integers & 0x7FF) * (np.abs(integers.astype(np.float64)) >= 2**53)


def _fields(rule: Retention) -> str:
    return f" from {listed(list(map(spell, keys_of(rule))))}" if rule.keys else ""


def _names(new: NewRows, key: Any) -> np.ndarray:
    """An int64 for each row, the same for equal values."""
    values = new[key]
    if values.dtype.kind in "biu" and values.size == len(values):
        return values.ravel().astype(np.int64)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise ValueError(
            f"GroupSampler got NaN in {spell(key)}, which names no group. Nothing was written."
        )
    return np.array(list(map(_name, values)), np.uint64).view(np.int64)


def _name(value: Any) -> int:
    """Whatever else a write holds, and whichever type a list's row has for the same numbers."""
    if not isinstance(value, bytes):
        own = np.asarray(value)
        if own.dtype.kind in "biu" and own.size == 1:
            return int(own.item()) % 2**64
        if own.dtype.kind in "biuf":
            own = own.astype(np.float64 if own.dtype.kind == "f" else np.int64)
        value = repr(own.tolist()).encode() if own.dtype.kind in "OU" else (own + 0).tobytes()
    return xxhash.xxh3_64_intdigest(value)
