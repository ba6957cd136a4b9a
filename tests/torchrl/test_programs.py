"""TorchRL's collectors, trainers and configs on rbpipe.torchrl."""

import dataclasses
import importlib
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from tests.torchrl.agents import cartpole, dqn, sac

pytest.importorskip("torchrl", reason="No TorchRL fits this tensordict and torch.")
pytestmark = pytest.mark.filterwarnings("ignore")


def packages():
    names = ("collectors", "envs", "modules", "objectives", "trainers.algorithms")
    found = {name.split(".")[-1]: importlib.import_module(f"torchrl.{name}") for name in names}
    return SimpleNamespace(data=importlib.import_module("rbpipe.torchrl"), **found)


@pytest.fixture
def rl():
    torch.manual_seed(0)
    return packages()


def make_cartpole():
    return cartpole(packages())


def greedy(rl, environment):
    actor = rl.modules.QValueActor(nn.Linear(4, 2), spec=environment.action_spec)
    return TensorDictSequential(actor, rl.modules.EGreedyModule(environment.action_spec))


@pytest.mark.parametrize("writes_itself", [False, True])
@pytest.mark.parametrize("extend_buffer", [False, True])
def test_a_field_that_a_collectors_first_random_frames_lack_is_zeros_there(
    rl, writes_itself, extend_buffer
):
    environment = cartpole(rl)
    buffer = rl.data.TensorDictReplayBuffer(storage=rl.data.LazyTensorStorage(500))
    own = {"replay_buffer": buffer, "extend_buffer": extend_buffer} if writes_itself else {}
    frames = {"frames_per_batch": 20, "total_frames": 80, "init_random_frames": 40}
    collector = rl.collectors.Collector(environment, greedy(rl, environment), **frames, **own)
    for batch in collector:
        if not writes_itself:
            buffer.extend(batch)
    collector.shutdown()
    assert len(buffer) == buffer.write_count == 80
    values = buffer["action_value"]
    assert not values[:40].any() and values[40:].all()


@pytest.mark.interop  # slow
@pytest.mark.parametrize("kind", ["MultiSyncCollector", "MultiAsyncCollector"])
def test_a_collector_of_several_processes_writes_to_a_prioritized_buffer(rl, kind):
    storage = rl.data.LazyTensorStorage(500)
    buffer = rl.data.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage)
    frames = {"frames_per_batch": 20, "total_frames": 80, "init_random_frames": 20}
    policy = greedy(rl, cartpole(rl))
    collector = getattr(rl.collectors, kind)(
        [make_cartpole] * 2, policy, replay_buffer=buffer, **frames
    )
    try:
        for _ in collector:
            batch = buffer.sample(8)
            buffer.update_tensordict_priority(batch.set("td_error", torch.full((8,), 2.0)))
    finally:
        collector.shutdown()
    assert buffer.shared and len(buffer) == buffer.write_count >= 80
    assert len(buffer["collector", "traj_ids"].unique()) >= 4
    assert (buffer["next", "step_count"] == buffer["step_count"] + 1).all()


def rows_trained_on(rl, kind, environment, policy, loss, buffer, **options):
    """Trains, and checks that the weights have moved."""
    before = [each.detach().clone() for each in policy.parameters()]
    collector = rl.collectors.Collector(environment, policy, frames_per_batch=32, total_frames=96)
    getattr(rl.algorithms, kind)(
        collector=collector,
        total_frames=96,
        frame_skip=1,
        optim_steps_per_batch=4,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 0.01),
        replay_buffer=buffer,
        progress_bar=False,
        enable_logging=False,
        **options,
    ).train()
    assert any(not old.equal(new) for old, new in zip(before, policy.parameters(), strict=True))
    return buffer.stats()["samples_returned"]


@pytest.mark.parametrize(("kind", "agent"), [("DQNTrainer", dqn), ("SACTrainer", sac)])
@pytest.mark.parametrize("prioritized", [False, True])
def test_the_off_policy_trainers_fill_the_buffer_and_learn_from_it(rl, kind, agent, prioritized):
    environment, loss = agent(rl)
    policy = loss.value_network if agent is dqn else loss.actor_network
    sampler = rl.data.PrioritizedSampler(200, 1, 1) if prioritized else None
    storage = rl.data.LazyMemmapStorage(200, device="cpu")
    buffer = rl.data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=8)
    updater = rl.objectives.SoftUpdate(loss, tau=0.1)
    rows = rows_trained_on(rl, kind, environment, policy, loss, buffer, target_net_updater=updater)
    assert rows == 96
    assert len(buffer) == 96
    assert not prioritized or len(buffer.sample(99)["priority_weight"].unique()) > 9


def test_the_ppo_trainer_learns_and_takes_the_sampler_for_torchrls_own(rl, recwarn):
    environment = cartpole(rl)
    policy = rl.modules.ProbabilisticActor(
        TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=rl.modules.OneHotCategorical,
        return_log_prob=True,
    )
    loss = rl.objectives.ClipPPOLoss(policy, rl.modules.ValueOperator(nn.Linear(4, 1)))
    storage, sampler = rl.data.LazyTensorStorage(32), rl.data.SamplerWithoutReplacement()
    buffer = rl.data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=8)
    assert rows_trained_on(rl, "PPOTrainer", environment, policy, loss, buffer, num_epochs=2) >= 96
    assert not [each for each in recwarn if "SamplerWithoutReplacement" in str(each.message)]


SLICES = {"slice_len": 2, "end_key": ["next", "done"]}
EXPONENTS = {"max_capacity": 9, "alpha": 0.7, "beta": 0.5, "eps": 1e-8, "reduction": "max"}
PARTS = {
    "storage": {
        name: {"max_size": 9}
        for name in ("LazyTensorStorage", "LazyMemmapStorage", "ListStorage", "LazyStackStorage")
    },
    "sampler": {
        **{name: {} for name in ("RandomSampler", "SamplerWithoutReplacement", "ConsumingSampler")},
        "SliceSampler": SLICES,
        "SliceSamplerWithoutReplacement": SLICES,
        "PrioritizedSampler": EXPONENTS,
        "PrioritizedSliceSampler": SLICES | EXPONENTS,
    },
    "writer": {
        "RoundRobinWriter": {},
        "TensorDictRoundRobinWriter": {},
        "TensorDictMaxValueWriter": {"rank_key": ["next", "reward"]},
    },
}


@pytest.mark.interop  # Hydra
@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
@pytest.mark.parametrize(("role", "name"), [(role, name) for role in PARTS for name in PARTS[role]])
def test_hydra_configs_work_with_only_their_targets_changed(kind, role, name):
    configs = importlib.import_module("torchrl.trainers.algorithms.configs.data")

    def config(name, **fields):
        theirs = getattr(configs, f"{name}Config")(**fields)
        return dataclasses.replace(theirs, _target_=f"rbpipe.torchrl.{name}")

    parts = {
        "storage": config("LazyTensorStorage", max_size=9),
        role: config(name, **PARTS[role][name]),
    }
    instantiate = importlib.import_module("hydra.utils").instantiate
    buffer = instantiate(config(kind, batch_size=2, **parts))
    outcome = {"reward": torch.rand(4, 1), "done": torch.zeros(4, 1, dtype=torch.bool)}
    buffer.extend(TensorDict(x=torch.arange(4), next=outcome, batch_size=[4]))
    assert type(getattr(buffer, role)).__module__.startswith("rbpipe.torchrl")
    assert buffer.sample()["x"].shape == (2,)


@pytest.mark.parametrize("agent", [dqn, sac])
def test_a_loss_an_estimator_and_torchrls_buffer_take_all_rows_held(rl, agent):
    environment, loss = agent(rl)
    rl.objectives.SoftUpdate(loss, tau=0.1)
    rows = environment.rollout(8)
    buffer = rl.data.TensorDictReplayBuffer(storage=rl.data.LazyTensorStorage(len(rows)))
    buffer.extend(rows)
    critic = rl.modules.ValueOperator(nn.Linear(rows["observation"].shape[-1], 1))
    estimator = rl.objectives.value.GAE(gamma=0.9, lmbda=0.9, value_network=critic)

    def results(batch):
        torch.manual_seed(0)
        return loss(batch).detach().set("advantage", estimator(batch)["advantage"])

    assert (results(buffer[:]) == results(rows.clone())).all()
    data = importlib.import_module("torchrl.data")
    theirs = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(9))
    theirs.extend(buffer[:])
    assert theirs["observation"].mul_(2).equal(2 * rows["observation"])
