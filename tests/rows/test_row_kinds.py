"""The containers and tensors that rows come in."""

import collections
import dataclasses
import os

import numpy as np
import pytest
import torch
import torch.distributed as distributed
from tensordict import TensorDict
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

from rbpipe import (
    LazyTensorStorage,
    ListStorage,
    Mixture,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
)
from tests.support import filled, plain

Transition = collections.namedtuple("Transition", ["state", "action"])


@dataclasses.dataclass
class Step:
    state: object
    action: int


def empty(**keywords):
    return ReplayBuffer(storage=LazyTensorStorage(9), **keywords)


def stored(buffer):
    return plain(buffer[:].exclude("index", "row_id"))


@pytest.mark.parametrize("kind", [Transition, Step])
def test_a_namedtuple_or_a_dataclass_gives_fields_by_name(kind):
    added, listed, stacked = empty(), empty(), empty()
    rows = [kind(torch.full((2,), float(i)), i) for i in range(3)]
    for row in rows:
        added.add(row)
    listed.extend(rows)
    stacked.extend(kind(torch.stack([row.state for row in rows]), torch.arange(3)))
    for buffer in (added, listed, stacked):
        assert stored(buffer) == {"state": [[0, 0], [1, 1], [2, 2]], "action": [0, 1, 2]}


def test_a_tuple_of_unlike_arrays_gets_numbered_keys_and_one_of_like_arrays_stacks():
    buffer = empty()
    buffer.add({"unlike": (np.ones(2), 7), "like": (1, 2), "named": Transition(np.ones(2), 3)})
    named = {"state": [[1, 1]], "action": [3]}
    assert stored(buffer) == {"unlike": {"0": [[1, 1]], "1": [7]}, "like": [[1, 2]], "named": named}


def test_a_list_of_namedtuples_of_like_items_is_one_array_unless_the_buffer_has_fields():
    bare, named = empty(), empty()
    named.add(Transition(0, 1))
    for buffer in (bare, named):
        buffer.extend([Transition(2, 3)])
    assert bare[:].tolist() == [[2, 3]]
    assert stored(named) == {"state": [0, 2], "action": [1, 3]}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict, Transition])
def test_a_list_storage_does_not_take_one_rows_fields_for_rows(kind):
    buffer = ReplayBuffer(storage=ListStorage(9))
    with pytest.raises(TypeError, match="list of rows"):
        buffer.extend(kind(state=[1, 2], action=[3, 4]))
    assert not len(buffer)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_names_of_a_rows_batch_dimensions_are_kept(prefetch):
    agents = TensorDict(
        {"y": torch.zeros(4, 5, 2, 3)}, [4, 5, 2, 3], names=[None, "time", None, "leg"]
    )
    rows = TensorDict({"x": torch.zeros(4, 5, 2), "agents": agents}, [4, 5, 2])
    rows.names = [None, "time", None]
    buffer, loaded = filled(rows, batch_size=2, prefetch=prefetch), empty(batch_size=2)
    loaded.load_state_dict(buffer.state_dict())
    mixed = Mixture([buffer, loaded], [1, 1], 2)
    for batch in (buffer.sample(), buffer[:], loaded.sample(), mixed.sample()):
        assert batch.names == [None, "time", None]
        assert batch["agents"].names == [None, "time", None, "leg"]


def test_slices_name_their_time_beside_a_rows_own_names():
    rows = TensorDict({"done": torch.zeros(6, 2, 1).bool()}, [6, 2], names=["time", "agent"])
    sampler = SliceSampler(slice_len=3, output_layout="batch_time")
    assert filled(rows, sampler=sampler).sample(6).names == [None, "time", "agent"]


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def zero_gradient(like):
    leaf = like.clone().requires_grad_()
    return torch.autograd.grad(leaf.sgn().sum(), leaf)[0]


class Tagged(torch.Tensor):
    pass


def test_a_tensor_that_stands_for_plain_values_is_stored_as_them(group):
    values = torch.arange(6.0).reshape(3, 2)
    wrapped = [collectives.all_gather_tensor(values, 0, group), values.as_subclass(Tagged)]
    for given in (*wrapped, torch.nn.Parameter(values)):
        assert filled({"x": given}, 3)[:]["x"].equal(values)
    buffer = filled({"x": zero_gradient(values)}, 9, sampler=PrioritizedSampler(eps=0))
    buffer.add({"x": zero_gradient(values[0])})
    buffer.update_priority([0, 1, 2], zero_gradient(values[:, 0]))
    assert buffer[:]["x"].equal(torch.zeros(4, 2))
    assert buffer.sample(9)["index"].eq(3).all()


def freed(values):
    values = values.clone()
    values.untyped_storage().resize_(0)
    return values


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (
            lambda x: distribute_tensor(x, init_device_mesh("cpu", (1,)), [Replicate()]),
            "full_tensor",
        ),
        (lambda x: torch.masked.masked_tensor(x, x > 0), "to_tensor"),
        (lambda x: FakeTensorMode().from_tensor(x), "FakeTensor"),
        (freed, "freed"),
    ],
)
def test_a_tensor_with_no_memory_of_its_own_is_refused(wrap, message, group):
    buffer = filled({"x": torch.ones(2, 3)}, 9)
    batch = dict(buffer[:])
    for write in (
        lambda: buffer.extend({"x": wrap(torch.ones(2, 3))}),
        lambda: buffer.add({"x": wrap(torch.ones(3))}),
        lambda: buffer.update_rows(batch | {"x": wrap(torch.ones(2, 3))}, "x"),
    ):
        with pytest.raises(TypeError, match=message):
            write()
    assert len(buffer) == 2


def test_a_tensor_inside_vmap_is_refused():
    buffer = filled({"x": torch.ones(2, 3)}, 9)
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(lambda row: buffer.add({"x": row}))(torch.ones(4, 3))
