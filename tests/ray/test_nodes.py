"""RayReplayBuffer on several real Ray nodes on loopback. Shards take seconds to start."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
import torch.distributed as distributed
from lightning.pytorch.strategies import DDPStrategy

import rbpipe
from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    PrioritizedSampler,
    RateLimiter,
    RayReplayBuffer,
    ReplayDataModule,
    SamplerWithoutReplacement,
)
from rbpipe.ray import link, placement
from rbpipe.ray.runtime import connect
from rbpipe.recipes.dqn import DQN
from rbpipe.recipes.networks import MLP
from tests.integrations.training import Learner, StartedElsewhere, savers, trainer_for
from tests.ranks import on_two_ranks
from tests.ray.nodes import Nodes, commands_and_addresses, nodes_of, on_each_shard
from tests.support import flat, numbered


@pytest.fixture(scope="module", autouse=True)
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        # A node whose port refuses is found dead in 3 s, not 15. A slow one has as long as ever.
        patch.setenv("RAY_health_check_initial_delay_ms", "0")
        patch.setenv("RAY_health_check_period_ms", "500")
        nodes = Nodes(connect("local"))
    try:
        nodes.add()
        yield nodes
    finally:
        nodes.close()
        ray.shutdown()


def wide(count, start=0):
    """A shard's share of a batch is too large for an answer, and waits in its node's store."""
    x = torch.arange(start, start + count)
    return {"x": x, "wide": x[:, None].float().expand(-1, 20_000)}


def shared_settings():
    storage, sampler = LazyTensorStorage(100), SamplerWithoutReplacement()
    return {"storage": storage, "sampler": sampler, "batch_size": 8, "prefetch": 2, "name": "all"}


@pytest.fixture(scope="module")
def _spread(tmp_path_factory):
    recovery = {"recovery_dir": tmp_path_factory.mktemp("recovery"), "recovery_seconds": 1e6}
    with RayReplayBuffer(2, **shared_settings(), **recovery, seed=0) as buffer:
        yield buffer


@pytest.fixture
def spread(_spread):
    _spread.empty()
    _spread.extend(wide(48))
    return _spread


def assert_whole(batches):
    for batch in batches:
        assert (batch["wide"] == batch["x"][:, None]).all()


def test_shards_are_spread_over_the_nodes_and_an_epoch_has_each_row_once(spread):
    assert len(set(nodes_of(spread))) == 2
    assert on_each_shard(spread, lambda: rbpipe.__file__) == [rbpipe.__file__] * 2
    batches = list(spread)
    assert sorted(flat(batches)) == list(range(48))
    assert_whole(batches)


def test_every_node_keeps_to_loopback_and_none_has_an_api_server(spread):
    commands, addresses = commands_and_addresses()
    assert sum("--raylet_socket_name=" in command for command in commands) == 2
    assert not any("dashboard.py" in command for command in commands)
    assert addresses
    assert all(address.is_loopback for address in addresses)


def loading_in_turn(buffer):
    """The second rank restores its rows only once the first has, as a slower one would."""
    restore_from = buffer.internals.restore_from

    def in_turn(read):
        for rank in range(2):
            if rank == distributed.get_rank():
                restored = restore_from(read)
            distributed.barrier()
        return restored

    buffer.internals.restore_from = in_turn
    return buffer


def ddp(folder, **keywords):
    strategy = DDPStrategy(cluster_environment=StartedElsewhere())
    return trainer_for(folder, strategy=strategy, devices=2, **keywords)


def train_and_resume(rank, address, folder):
    def fit(seed, resume=None, **keywords):
        def rewrite(buffer, batch):  # which makes the checkpoints hold the rows
            buffer.update_rows(batch, "wide")

        torch.manual_seed(seed)
        model = Learner(rewrite)
        with RayReplayBuffer(2, **shared_settings(), address=address, seed=seed + rank) as buffer:
            if resume and rank == 0:
                buffer.empty()
            trainer = ddp(folder, max_epochs=2, **keywords)
            trainer.fit(
                model, datamodule=ReplayDataModule(loading_in_turn(buffer)), ckpt_path=resume
            )
        return model.seen, [weights.tolist() for weights in model.parameters()]

    return fit(0, callbacks=savers(folder)[:1]), fit(5, folder / "batch-step=1.ckpt")


def test_two_ranks_share_an_epoch_by_name_and_resume_it_exactly(spread, nodes, tmp_path):
    ranks = on_two_ranks(train_and_resume, nodes.address, tmp_path, method="forkserver")
    for epoch in range(2):
        batches = [rows for (seen, _), _ in ranks for at, rows in seen if at == epoch]
        assert sorted(row for rows in batches for row in rows) == list(range(48))
    for (seen, weights), resumed in ranks:
        assert resumed == (seen[1:], weights)
    assert len(spread) == 48


def test_a_killed_nodes_shard_comes_back_elsewhere_from_its_checkpoint(spread, nodes, tmp_path):
    spread.dumps(tmp_path)  # which renews the shards' own checkpoints
    spread.extend(wide(12, 48))
    old, before = torch.cat(list(spread)), nodes_of(spread)
    shard = 1 - before.index(ray.get_runtime_context().get_node_id())
    on_shard = set(old["x"][old["index"] // 50 == shard].tolist())
    lost = on_shard - set(range(48))
    assert 0 < len(lost) < 12

    running = iter(spread)
    batches = [next(running)]
    len(spread)  # by now the shards have answered for the prefetched batches
    nodes.kill(before[shard])
    nodes.add()
    with pytest.warns(UserWarning, match=f"Shard {shard} .* checkpoint. At least {len(lost)} rows"):
        batches += running
    assert_whole(batches)
    assert len(flat(batches)) == len(set(flat(batches)))
    assert set(flat(batches)) >= set(range(60)) - lost
    assert sorted(flat(spread)) == sorted(set(range(60)) - lost)
    assert before[shard] not in nodes_of(spread)
    assert spread.update_rows(old, "x") == 60 - len(on_shard)
    assert (spread.stats()["restarts"], spread.stats()["rows_lost"]) == (1, len(lost))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(link, "_SLOW_SECONDS", 0.5)
    monkeypatch.setattr(placement, "_PATIENCE_SECONDS", 0.1)


def test_shards_that_fit_on_no_node_are_explained_and_leave_their_name_free(impatient):
    settings = {"storage": LazyTensorStorage(10), "actor_options": {"resources": {"absent": 1}}}
    with (
        pytest.warns(UserWarning, match="Shard 0 cannot start.* Waiting up to"),
        pytest.raises(RuntimeError, match="no live node has what actor_options asks for"),
    ):
        RayReplayBuffer(1, **settings, name="nowhere")
    with pytest.raises(ValueError, match="Failed to look up actor"):
        ray.get_actor("nowhere/0", "rbpipe")


@pytest.mark.soak
def test_three_nodes_get_a_shard_each_and_the_loss_of_one_without_recovery_is_an_error(nodes):
    doomed = nodes.add()
    storage = LazyTensorStorage(90, ndim=2, streams=3)
    settings = {"storage": storage, "sampler": PrioritizedSampler(), "batch_size": 30}
    with RayReplayBuffer(3, **settings, prefetch=4, seed=0) as buffer:
        assert len(set(nodes_of(buffer))) == 3
        shard = nodes_of(buffer).index(doomed)
        for stream in range(3):
            buffer.extend(wide(10, 10 * stream), stream=stream)
        running = iter(buffer)
        next(running)
        nodes.kill(doomed)
        with pytest.raises(RuntimeError, match=f"Shard {shard} died, and its rows are lost"):
            assert_whole([next(running) for _ in range(30)])
        with pytest.warns(UserWarning, match=f"Shard {shard} .* empty.* At least 10 rows"):
            buffer.empty()
        buffer.extend(wide(5, 100), stream=shard)
        assert buffer.stats()[f"shard_rows/{shard}"] == 5


@pytest.mark.soak
def test_a_shard_that_only_its_dead_node_fits_is_explained_until_another_joins(nodes, tmp_path):
    first, recovery = nodes.add(disk=1), {"recovery_dir": tmp_path, "recovery_seconds": 0}
    options = {"resources": {"disk": 1}}
    buffer = RayReplayBuffer(1, storage=LazyTensorStorage(9), actor_options=options, **recovery)
    buffer.extend(numbered(5))
    buffer._link.placement._patience = 0.1
    nodes.kill(first)
    with (
        pytest.warns(UserWarning, match="Shard 0 cannot start"),
        pytest.raises(RuntimeError, match="Add such a node"),
    ):
        len(buffer)
    second = nodes.add(disk=1)
    assert nodes_of(buffer) == [second]
    with pytest.warns(UserWarning, match="from its last checkpoint. At least 0 rows"):
        assert len(buffer) == 5
    buffer.close()
    nodes.kill(second)


@pytest.mark.soak
def test_closing_does_not_wait_for_a_shard_without_a_node(nodes, tmp_path):
    node, recovery = nodes.add(tape=1), {"recovery_dir": tmp_path, "recovery_seconds": 0}
    options = {"resources": {"tape": 1}}
    buffer = RayReplayBuffer(1, storage=LazyTensorStorage(9), actor_options=options, **recovery)
    buffer.extend(numbered(5))
    assert any(tmp_path.iterdir())
    nodes.kill(node)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(len, buffer)
        buffer.close()
        with pytest.raises(RuntimeError):
            waiting.result()
    assert not any(tmp_path.iterdir())


@pytest.mark.soak
def test_clients_are_told_when_the_creators_node_dies(nodes):
    class Creator:
        def create(self):
            self.buffer = rbpipe.RayReplayBuffer(1, storage=LazyTensorStorage(9))
            self.buffer.extend(torch.arange(5))
            return pickle.dumps(self.buffer)

    node = nodes.add(creator=1)
    creator = ray.remote(num_cpus=0, resources={"creator": 1})(Creator).remote()
    buffer = pickle.loads(ray.get(creator.create.remote()))
    assert len(buffer) == 5
    nodes.kill(node)
    with pytest.raises(RuntimeError, match="shards are gone"):
        while True:  # a shard on another node lives until Ray has found this one dead
            len(buffer)


@pytest.mark.soak
def test_writes_and_batches_count_once_when_ray_loses_their_answers(nodes):
    def visit(buffer):
        buffer.extend(torch.arange(4))
        buffer.extend(torch.arange(4))
        batches = 0
        with pytest.raises(TimeoutError):
            while True:
                buffer.sample(timeout=0)
                batches += 1
        return batches, len(buffer)

    # Ray's own fault injection: that worker loses the answers to a third of its calls.
    faults = {"num_failures": -1, "req_failure_prob": 0, "resp_failure_prob": 33}
    faults = {"CoreWorkerService.grpc_client.PushTask": faults | {"in_flight_failure_prob": 0}}
    variables = {"RAY_testing_rpc_failure": json.dumps(faults)}
    limiter = RateLimiter(samples_per_insert=1, min_size=1, tolerance=8)
    with RayReplayBuffer(1, storage=LazyTensorStorage(9), batch_size=1, limiter=limiter) as buffer:
        task = ray.remote(runtime_env={"env_vars": variables})(visit)
        assert ray.get(task.remote(buffer)) == (8 - 1 + 8, 8)


def collect_and_resume(rank, address, folder):
    def fit(steps, **resume):
        settings = {"storage": LazyTensorStorage(1000), "batch_size": 16, "prefetch": 2}
        buffer = RayReplayBuffer(2, **settings, name="collected", address=address)
        before = len(buffer)
        collector = GymCollector("CartPole-v1", warmup_steps=40, steps_per_batch=10, seed=0)
        data = ReplayDataModule(loading_in_turn(buffer), collector=collector, batches_per_epoch=6)
        trainer = ddp(folder, max_steps=steps, callbacks=savers(folder)[:1])
        trainer.fit(DQN(MLP(4, 2, [8])), datamodule=data, **resume)
        after = len(buffer)
        distributed.barrier()
        buffer.close()  # one of the ranks has created the shards, so they end here
        distributed.barrier()
        return before, after, trainer.global_step

    return fit(8), fit(8, ckpt_path=folder / "batch-step=3.ckpt")


@pytest.mark.soak
def test_ranks_that_collect_into_one_buffer_resume_on_new_shards(nodes, tmp_path):
    for whole, resumed in on_two_ranks(collect_and_resume, nodes.address, tmp_path, method="spawn"):
        assert whole == resumed == (0, 2 * (40 + 8 * 10), 8)


def name_a_buffer_on_an_own_ray(rank, before_the_group, folder):
    def create(name):
        return RayReplayBuffer(1, storage=LazyTensorStorage(9), name=name)

    try:
        if before_the_group:
            distributed.barrier()
            distributed.destroy_process_group()
            buffer = create("ours")
            store = f"file://{folder}/store"
            distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            len(buffer)
        else:
            create(f"only rank {rank}").close()
            create("ours")
    except RuntimeError as error:
        return str(error)
    finally:
        distributed.barrier()
        ray.shutdown()


@pytest.mark.soak
@pytest.mark.parametrize("as_under_lightning", [False, True])
def test_one_name_is_refused_on_ranks_that_each_start_a_ray(as_under_lightning, tmp_path):
    errors = on_two_ranks(name_a_buffer_on_an_own_ray, as_under_lightning, tmp_path, method="spawn")
    (error,) = filter(None, errors)
    assert "named 'ours' would share nothing. Run `ray start --head`" in error
