# PPO on CartPole. Each of the trainer's epochs is one rollout.
seed_everything: 0

data:
  buffer:
    class_path: rbpipe.ReplayBuffer
    init_args:
      storage:
        class_path: rbpipe.LazyTensorStorage
        init_args: {max_size: 2048}  # one rollout: num_envs * rollout_steps
      sampler: rbpipe.SamplerWithoutReplacement
      batch_size: 256
  collector:
    class_path: rbpipe.GymCollector
    init_args:
      env: CartPole-v1
      num_envs: 16
  rollout_steps: 128
  rollout_epochs: 10

model:
  class_path: rbpipe.recipes.ppo.PPO
  init_args:
    actor:
      class_path: rbpipe.recipes.networks.MLP
      init_args: {inputs: 4, outputs: 2, hidden: [64, 64]}
    critic:
      class_path: rbpipe.recipes.networks.MLP
      init_args: {inputs: 4, outputs: 1, hidden: [64, 64]}
    learning_rate: 1e-3
    gamma: 0.98

trainer:
  accelerator: cpu
  max_epochs: 50
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: ppo_cartpole}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: CartPole-v1
        num_envs: 20
        episodes: 20
        every_n_batches: 400
