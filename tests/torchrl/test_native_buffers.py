"""rbpipe between TorchRL's collectors and its losses, value estimators and transforms."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from rbpipe import (
    LazyTensorStorage,
    NStep,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictPrioritizedReplayBuffer,
)
from tests.torchrl.agents import cartpole, dqn, sac

pytest.importorskip("torchrl", reason="No TorchRL fits this tensordict and torch.")

GAMMA, LAMBDA = 0.9, 0.8
# Each episode's length and ending. The last is still under way, and shorter than a slice.
EPISODES = [(6, "terminated"), (2, "terminated"), (5, "truncated"), (3, "truncated"), (2, None)]
SLICE = 4


@pytest.fixture
def rl():
    torch.manual_seed(0)
    names = ("collectors", "data", "envs", "modules", "objectives")
    return SimpleNamespace(**{name: importlib.import_module(f"torchrl.{name}") for name in names})


def collect(rl, environment, frames=200):
    """Two batches of random play."""
    collector = rl.collectors.Collector(
        environment,
        rl.modules.RandomPolicy(environment.action_spec),
        frames_per_batch=frames // 2,
        total_frames=frames,
    )
    collector.set_seed(0)
    try:
        return [batch.clone() for batch in collector]
    finally:
        collector.shutdown()


def episodes():
    """``EPISODES``, with a random reward and a random next observation for each step."""
    parts = []
    for length, ending in EPISODES:
        observations, last = torch.randn(length + 1, 1), torch.arange(length)[:, None] == length - 1
        flags = {flag: last & (flag == ending) for flag in ("terminated", "truncated")}
        outcome = {"observation": observations[1:], "reward": torch.randn(length, 1), **flags}
        outcome["done"] = last & (ending is not None)
        parts.append(TensorDict({"observation": observations[:-1], "next": outcome}, [length]))
    return torch.cat(parts)


def holding(rows, **options):
    buffer = ReplayBuffer(storage=LazyTensorStorage(len(rows)), seed=0, **options)
    buffer.extend(rows)
    return buffer


def assert_same_fields(batch, expected):
    for key, value in expected.items(include_nested=True, leaves_only=True):
        assert_close(batch[key], value, rtol=0, atol=0, msg=f"{key} differs")


def test_a_collectors_rows_come_back_unchanged(rl):
    batches = collect(rl, cartpole(rl))
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    for batch in batches:
        buffer.extend(batch)
    assert_same_fields(buffer[:], torch.cat(batches))


def test_a_batched_collectors_environments_become_streams(rl):
    batches = collect(rl, rl.envs.SerialEnv(4, lambda: cartpole(rl)))
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000, ndim=2))
    slots = torch.cat([buffer.extend(batch) for batch in batches], dim=1)
    assert slots.shape == (4, 50)
    assert_same_fields(buffer[slots], torch.cat(batches, dim=1))


@pytest.mark.parametrize("layout", ["one environment", "streams", "flattened"])
def test_slices_of_collected_rows_stay_in_one_trajectory(rl, layout):
    single = layout == "one environment"
    environment = cartpole(rl) if single else rl.envs.SerialEnv(4, lambda: cartpole(rl))
    storage = LazyTensorStorage(160, ndim=2 if layout == "streams" else 1)
    sampler = SliceSampler(slice_len=SLICE, output_layout="batch_time")
    buffer = ReplayBuffer(storage=storage, sampler=sampler, seed=0)
    for batch in collect(rl, environment):
        buffer.extend(batch.reshape(-1) if layout == "flattened" else batch)
    slices = buffer.sample(500 * SLICE)
    assert (slices["collector", "traj_ids"].diff(dim=1) == 0).all()
    assert (slices["step_count"].diff(dim=1) == 1).all()
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
    assert slices["is_init"][:, 0].all() and not slices["is_init"][:, 1:].any()


def test_a_collector_can_write_to_the_buffer_itself(rl):
    environment, buffer = cartpole(rl), ReplayBuffer(storage=LazyTensorStorage(1000))
    policy = rl.modules.RandomPolicy(environment.action_spec)
    collector = rl.collectors.Collector(
        environment, policy, frames_per_batch=50, total_frames=100, replay_buffer=buffer
    )
    for _ in collector:
        pass
    collector.shutdown()
    assert len(buffer) == 100


@pytest.mark.parametrize("agent", [dqn, sac])
def test_a_loss_takes_a_batch_and_its_errors_become_priorities(rl, agent):
    environment, loss = agent(rl)
    rl.objectives.SoftUpdate(loss, tau=0.1)
    rows = torch.cat(collect(rl, environment))
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, eps=0, storage=LazyTensorStorage(len(rows)), seed=0
    )
    buffer.extend(rows)
    priorities = torch.rand(len(rows)) + 0.5
    buffer.update_priority(torch.arange(len(rows)), priorities)
    batch = buffer.sample(32)
    plain = rows[batch["index"]].set("priority_weight", batch["priority_weight"])

    def losses(data):
        torch.manual_seed(0)
        return loss(data)

    ours = losses(batch)
    assert_same_fields(ours, losses(plain))
    sum(value for key, value in ours.items() if key.startswith("loss")).backward()
    assert any(p.grad is not None and p.grad.any() for p in loss.parameters())

    buffer.update_tensordict_priority(batch)
    for slot, error in zip(batch["index"], batch["td_error"].flatten(), strict=True):
        priorities[slot] = error
    after = buffer.sample(2000)
    assert_close(after["priority_weight"], priorities.min() / priorities[after["index"]])


def value_network():
    """A state's value is its observation."""
    return TensorDictModule(torch.clone, ["observation"], ["state_value"])


def lambda_returns(steps):
    """The targets of one run of consecutive steps, from the definition."""
    outcome, targets = steps["next"], []
    following = outcome["observation"][-1]
    for step in reversed(outcome.unbind(0)):
        blend = (1 - LAMBDA) * step["observation"] + LAMBDA * following
        following = step["reward"] + GAMMA * ~step["terminated"] * blend
        targets.append(following)
    return torch.stack(targets[::-1])


@pytest.mark.parametrize("estimator", ["GAE", "TDLambdaEstimator"])
@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("strict_length", [True, False], ids=["strict", "padded"])
@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_value_estimators_keep_within_a_slice(rl, estimator, vectorized, strict_length, layout):
    rows = episodes()
    sampler = SliceSamplerWithoutReplacement(
        slice_len=SLICE, strict_length=strict_length, output_layout=layout
    )
    batch = next(iter(holding(rows, sampler=sampler, batch_size=100 * SLICE)))
    getattr(rl.objectives.value, estimator)(
        gamma=GAMMA, lmbda=LAMBDA, value_network=value_network(), vectorized=vectorized
    )(batch)

    slices = batch.reshape(-1, SLICE).unbind(0)
    assert len(slices) == (5 if strict_length else 8)
    for steps in slices:
        real = steps if strict_length else steps[steps["collector", "mask"]]
        assert_close(real["value_target"], lambda_returns(rows[real["index"]]))


def test_a_one_step_estimator_gives_n_step_targets_with_nstep(rl):
    rows, n = episodes(), 3
    in_order = SamplerWithoutReplacement(shuffle=False)
    batch = holding(rows, sampler=in_order, views=NStep(n, GAMMA)).sample(len(rows))
    rl.objectives.value.TD0Estimator(gamma=GAMMA, value_network=value_network())(batch)

    expected = []
    for episode in rows["next"].split([length for length, _ in EPISODES]):
        for start in range(len(episode)):
            steps = episode[start : start + n]
            target = steps["observation"][-1] * ~steps["terminated"][-1]
            for reward in steps["reward"].flip(0):
                target = reward + GAMMA * target
            expected.append(target)
    assert_close(batch["value_target"], torch.stack(expected))


PIXELS, OBSERVATIONS = (["pixels", ("next", "pixels")], ["observation", ("next", "observation")])
TRANSFORMS = {
    "ObservationNorm": lambda envs: envs.ObservationNorm(1.0, 2.0, in_keys=OBSERVATIONS),
    "RewardScaling": lambda envs: envs.RewardScaling(1.0, 2.0, in_keys=[("next", "reward")]),
    "RewardClipping": lambda envs: envs.RewardClipping(-0.1, 0.1, in_keys=[("next", "reward")]),
    "DoubleToFloat": lambda envs: envs.DoubleToFloat(in_keys=["action"]),
    "RenameTransform": lambda envs: envs.RenameTransform(["observation"], ["state"]),
    "ExcludeTransform": lambda envs: envs.ExcludeTransform("pixels"),
    "CatTensors": lambda envs: envs.CatTensors(["observation", ("next", "reward")], "joined"),
    "UnsqueezeTransform": lambda envs: envs.UnsqueezeTransform(-1, in_keys=OBSERVATIONS),
    "Compose": lambda envs: envs.Compose(
        envs.ToTensorImage(in_keys=PIXELS), envs.GrayScale(in_keys=PIXELS)
    ),
}


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_in_torchrls_buffer(rl, name, prefetch):
    rows = episodes()
    rows["action"] = torch.randn(len(rows), 2, dtype=torch.float64)
    for key in PIXELS:
        rows[key] = torch.randint(256, (len(rows), 8, 8, 3), dtype=torch.uint8)
    theirs = rl.data.ReplayBuffer(
        storage=rl.data.LazyTensorStorage(len(rows)),
        sampler=rl.data.SamplerWithoutReplacement(shuffle=False),
        transform=TRANSFORMS[name](rl.envs),
    )
    theirs.extend(rows.clone())
    expected = theirs.sample(len(rows))

    options = {"transform": TRANSFORMS[name](rl.envs), "prefetch": prefetch}
    in_order = SamplerWithoutReplacement(shuffle=False)
    with holding(rows, sampler=in_order, batch_size=len(rows), **options) as buffer:
        batch = buffer.sample().exclude("index", "row_id")
        assert set(batch.keys(True, True)) == set(expected.keys(True, True))
        assert_same_fields(batch, expected)
        assert_same_fields(buffer[:], rows)


def test_a_transform_that_acts_on_writes_can_be_applied_before_them(rl):
    rows = episodes()[: sum(length for length, ending in EPISODES if ending)]
    to_go = rl.envs.Reward2GoTransform(gamma=GAMMA, out_keys=["to_go"])
    theirs = rl.data.ReplayBuffer(storage=rl.data.LazyTensorStorage(len(rows)), transform=to_go)
    theirs.extend(rows.clone())
    assert_close(holding(to_go.inv(rows))[:]["to_go"], theirs[:]["to_go"])


def test_a_transform_with_an_inverse_half_of_its_own_is_refused_if_that_would_act(rl):
    class Mine(rl.envs.Transform):
        def _inv_call(self, rows):
            return rows

    envs = rl.envs
    frames = {"N": 2, "dim": -1, "in_keys": ["observation"]}
    for transform in (
        envs.ExcludeTransform("pixels", inverse=True),
        envs.transforms.PolicyAgeFilter(current_version=lambda: 0, max_policy_lag=1),
        envs.CatFrames(**frames, as_inverse=True),
        envs.Compose(envs.ExcludeTransform("pixels"), Mine()),
    ):
        with pytest.raises(ValueError, match="acts when rows are written"):
            holding(episodes(), transform=transform)
    assert len(holding(episodes(), transform=envs.CatFrames(**frames)))
