import pytest
import torch

from rbpipe.storage.pool import LeafPool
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
