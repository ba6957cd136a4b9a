import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rbpipe.views.leaf_pool import LeafPool
from tests.support import filled


@pytest.mark.parametrize(
    "keep", [lambda t: t[1:], lambda t: t.numpy(), lambda t: t.untyped_storage()]
)
def test_memory_is_lent_again_only_when_nothing_refers_to_it(keep):
    pool = LeafPool(torch.Size([4, 100]), torch.float32)
    leaf = pool()
    address, kept = leaf.data_ptr(), keep(leaf)
    del leaf
    other = pool()
    assert other.data_ptr() != address
    del kept
    assert pool().data_ptr() == address


@pytest.mark.parametrize("threads", [1, 3])
def test_large_batches_that_are_kept_never_change(threads):
    frames = torch.arange(50, dtype=torch.uint8)[:, None].expand(50, 28224)
    buffer = filled({"frames": frames}, capacity=50, batch_size=250, prefetch=2)
    torch.set_num_threads(threads)
    try:
        kept = [
            batch for step in range(12) if (batch := buffer.sample()) is not None and step % 3 == 0
        ]
    finally:
        torch.set_num_threads(1)
    assert all(batch["frames"].eq(batch["index"][:, None]).all() for batch in kept)


def test_a_large_leaf_can_be_detached_resized_and_shared_like_a_small_one():
    buffer = filled({"x": torch.ones(9, 1 << 16)}, capacity=9, batch_size=2)
    for change in (
        torch.Tensor.detach_,
        lambda x: x.resize_(3, 1 << 16),
        torch.Tensor.share_memory_,
    ):
        assert change(buffer.sample()["x"])[:2].eq(1).all()
        leaf = buffer.sample()["x"]
        assert leaf.shape == (2, 1 << 16) and leaf.eq(1).all() and not leaf.is_shared()
        del leaf


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 5), (2, 3, 4)])
def test_a_small_leaf_is_an_ordinary_contiguous_tensor_whatever_the_default_device(shape):
    rows = torch.rand(9, *shape)
    buffer = filled({"x": rows}, capacity=9, batch_size=4)
    with torch.device("meta"):
        batch = buffer.sample()
    assert torch.equal(batch["x"], rows[batch["index"]])
    assert batch["x"].stride() == torch.empty(4, *shape).stride()
    assert batch["x"].resize_(1000).share_memory_().is_shared()


def test_a_large_leaf_in_fake_mode_is_refused_though_the_small_ones_have_memory():
    buffer = filled({"x": torch.ones(9, 1 << 16)}, capacity=9, batch_size=2)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises((TypeError, RuntimeError)):
        buffer.sample()
    assert buffer.sample()["x"].eq(1).all()
