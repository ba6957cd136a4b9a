"""What a buffer holds, as plain data that does not depend on a seed's batches.

A row is named by the step that its scenario wrote into it, or else by its id.
"""

import itertools

import torch
import xxhash
from tensordict import TensorDictBase, is_non_tensor

import rbpipe

_ENOUGH = 12_000  # draws, to miss the least likely row of any scenario once in a billion runs


def steps_of(batch):
    if isinstance(batch, torch.Tensor):
        return batch.long().tolist()
    if isinstance(batch, list):
        return [row["step"] for row in batch]
    return batch["step" if "step" in batch else "row_id"].reshape(len(batch), -1)[:, 0].tolist()


def _spelled(value):
    if is_non_tensor(value):
        return value.tolist()
    if isinstance(value, TensorDictBase | dict):
        return {name: _spelled(value[name]) for name in sorted(value.keys()) if name != "index"}
    if isinstance(value, torch.Tensor):
        # Sums and discounts may differ in their last bits between versions of torch.
        exact = value.double().round(decimals=4) if value.is_floating_point() else value
        return [str(value.dtype), list(value.shape), exact.tolist()]
    if isinstance(value, list):
        return list(map(_spelled, value))
    return value


def digest(rows):
    """Of every key, type, shape and value, the row ids too. Slots are the storage's own affair."""
    return xxhash.xxh3_64_hexdigest(repr(_spelled(rows)).encode())


def picked(rows, places):
    return [rows[place] for place in places] if isinstance(rows, list) else rows[places]


def once_each(rows, stride=1):
    """The distinct steps among every ``stride``-th row, and a place of each."""
    steps = steps_of(rows)
    places = {steps[place]: place for place in range(0, len(steps), stride)}
    return sorted(places), [places[step] for step in sorted(places)]


def slice_len(buffer):
    return getattr(buffer.sampler, "slice_len", 1)


def anchors(source, batch):
    """The rows or slices of a batch, by their first steps. Of a mixture, its first buffer's."""
    if isinstance(source, rbpipe.Mixture):
        return anchors(source.buffers[0], batch[batch["buffer_id"] == 0])
    is_flat = not isinstance(batch, TensorDictBase) or batch.ndim == 1
    return steps_of(batch)[:: slice_len(source) if is_flat else 1]


def all_anchors(source, batches):
    return itertools.chain.from_iterable(anchors(source, batch) for batch in batches)


def counts(source):
    if isinstance(source, rbpipe.Mixture):
        return list(map(counts, source.buffers))
    stats = source.stats()
    return {name: stats[name] for name in stats if name.startswith(("rows", "written", "dropped"))}


def _rows(buffer):
    rows = buffer[:]
    held, places = once_each(rows)
    found = {"held": held, "rows": digest(picked(rows, places))}
    if isinstance(rows, TensorDictBase):
        ids = rows["row_id"][places].reshape(len(places), -1)[:, 0]
        found["views"] = digest(buffer.read(ids))
        found["episodes"] = sorted(steps_of(buffer[slots])[-1] for slots in buffer.episodes())
    return found


def _rows_on_ray(buffer):
    """Shards show their rows only in batches. A second epoch is whole, whatever was left."""
    batch = [buffer.sample(_ENOUGH) for _ in range(2)][-1]
    held, places = once_each(batch)
    rows = batch.select("step", "observation", ("next", "observation"), ("next", "reward"))
    return {"held": held, "rows": digest(rows[places])}


def weights(batch, stride=1):
    """Each row's or slice's, from which its priority follows."""
    info = batch.info if isinstance(batch, list) else batch
    drawn = info["priority_weight"].reshape(len(batch), -1)[:, 0]
    steps, places = once_each(batch, stride)
    return {str(step): round(w, 5) for step, w in zip(steps, drawn[places].tolist(), strict=True)}


def contents(source):
    """Rows, episode ends and priorities. It samples, so look at an epoch's rest first."""
    if isinstance(source, rbpipe.Mixture):
        return list(map(contents, source.buffers))
    found = _rows(source) if isinstance(source, rbpipe.ReplayBuffer) else _rows_on_ray(source)
    if isinstance(source.sampler, rbpipe.PrioritizedSampler | rbpipe.PrioritizedSliceSampler):
        found["weights"] = weights(source.sample(_ENOUGH), slice_len(source))
        found["highest"] = round(source.stats()["priority_max"], 5)
    return found
