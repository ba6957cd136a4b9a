import pytest
import tensordict
import torch
from tensordict import TensorDict
from torch.utils._pytree import tree_leaves, tree_map_only

from rbpipe import LazyTensorStorage, ReplayBuffer


def batch_of(**extra):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), batch_size=3, seed=0)
    buffer.extend({"x": torch.arange(4.0), "next": {"y": torch.arange(4.0) + 10}, **extra})
    return buffer.sample()


@pytest.mark.parametrize("extra", [{}, {"mission": ["a", "b", "c", "d"]}])
def test_torchs_tree_functions_reach_a_batchs_tensors(extra):
    if extra and tensordict.__version__.startswith("0.10."):
        pytest.skip("tensordict 0.10 cannot map over the strings of any TensorDict")
    batch = batch_of(**extra)
    doubled = tree_map_only(torch.Tensor, lambda leaf: leaf * 2, batch)
    assert doubled.batch_size == (3,)
    assert doubled["x"].equal(batch["x"] * 2)
    assert doubled["next", "y"].equal(batch["x"] * 2 + 20)
    if extra:
        assert doubled["mission"] == [extra["mission"][int(x)] for x in batch["x"]]
    assert len(tree_leaves(batch)) == len(tree_leaves(TensorDict(batch.to_dict(), [3])))


@pytest.mark.parametrize(
    "wrap", [torch.vmap, lambda f: torch.compile(f, backend="eager", fullgraph=True)]
)
def test_a_batch_goes_through_vmap_and_compile(wrap):
    batch = batch_of()
    assert wrap(lambda rows: rows["next", "y"] - rows["x"])(batch).tolist() == [10, 10, 10]
