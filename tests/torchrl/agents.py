"""Small environments and losses of TorchRL's. ``rl`` holds its packages."""

from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn


def cartpole(rl):
    tracked = rl.envs.Compose(rl.envs.StepCounter(15), rl.envs.InitTracker())
    return rl.envs.TransformedEnv(rl.envs.GymEnv("CartPole-v1"), tracked)


def dqn(rl):
    environment = cartpole(rl)
    actor = rl.modules.QValueActor(nn.Linear(4, 2), spec=environment.action_spec)
    return environment, rl.objectives.DQNLoss(actor, action_space=environment.action_spec)


def sac(rl):
    environment = rl.envs.GymEnv("Pendulum-v1")
    head = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    actor = rl.modules.ProbabilisticActor(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=environment.action_spec,
        distribution_class=rl.modules.TanhNormal,
    )
    critic = rl.modules.ValueOperator(rl.modules.MLP(4, 1, 1, 8), ["observation", "action"])
    return environment, rl.objectives.SACLoss(actor, critic)
