"""Each scenario's run up to its save, and what it must go on with after a load."""

import contextlib
import itertools

import torch

import rbpipe
from tests.released import scenarios
from tests.released.contents import all_anchors, contents, counts, steps_of

TAKEN = 2  # batches before a save


def epochs(source):
    while True:
        yield from source


def samples(source):
    while True:
        yield source.sample()


def whole_epoch(source):
    """The anchors of an epoch, or None if the sampler has no epochs."""
    buffer = source.buffers[0] if isinstance(source, rbpipe.Mixture) else source
    kinds = rbpipe.SamplerWithoutReplacement | rbpipe.SliceSamplerWithoutReplacement
    return set(all_anchors(buffer, buffer)) if isinstance(buffer.sampler, kinds) else None


def take(source, batches):
    return set(all_anchors(source, itertools.islice(batches, TAKEN)))


def afterwards(scenario, buffer):
    """What shows the state that no row does: write heads, versions, worths, uses and a queue."""
    if isinstance(scenario, scenarios.Mixed) or scenario.shards:
        return None
    if scenario.sampler == "own":
        return steps_of(buffer.sample())
    rules = [rule for rule, *_ in scenario.rules]
    if rbpipe.Reservoir in rules:
        return None
    if rbpipe.MaxUses in rules:
        uses = []
        with contextlib.suppress(rbpipe.NothingToSample):
            while True:
                uses += steps_of(buffer.sample(1))
        return sorted(uses)
    scenario.write(buffer, 129, 3)
    if "queue" in scenario.sampler:
        buffer.finish()
        return sorted(step for batch in buffer for step in batch["step"].flatten().tolist())
    return [buffer.version, *sorted(steps_of(buffer[:]))]


def run_whole(scenario, save):
    with scenario.fill(scenario.empty()) as twin:
        epoch = whole_epoch(twin)
    with scenario.fill(scenario.empty()) as buffer:
        batches = epochs(buffer)
        taken = {"pass": take(buffer, batches), "sample": take(buffer, samples(buffer))}
        scenario.disturb(buffer)
        save(buffer)
        batches.close()
        return {
            "left": epoch and {name: sorted(epoch - own) for name, own in taken.items()},
            "counts": counts(buffer),
            "contents": contents(buffer),
            "afterwards": afterwards(scenario, buffer),
        }


def run_loader(make, wrap, save):
    with make() as twin:
        epoch = whole_epoch(twin)
    with make() as buffer:
        loader = wrap(buffer)
        batches = iter(loader)
        taken = take(buffer, batches)
        save(loader.state_dict())
        return {
            "left": epoch and sorted(epoch - taken),
            "taken": sorted(taken),
            "batches": len(list(batches)),
            "contents": contents(buffer),
        }


def forget_priorities(source):
    """So that only a load can bring them back."""
    for buffer in source.buffers if isinstance(source, rbpipe.Mixture) else [source]:
        if isinstance(buffer.sampler, rbpipe.PrioritizedSampler):
            buffer.update_priority(buffer[:], torch.ones(len(buffer)))
    return source
