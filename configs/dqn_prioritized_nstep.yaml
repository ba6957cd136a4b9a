# Double DQN on CartPole with prioritized replay and 3-step returns.
seed_everything: 0

data:
  buffer:
    class_path: rbpipe.ReplayBuffer
    init_args:
      storage:
        class_path: rbpipe.LazyTensorStorage
        # n-step returns follow an episode, so each environment needs its own stream.
        init_args: {max_size: 200_000, ndim: 2}
      sampler:
        class_path: rbpipe.PrioritizedSampler
        init_args: {alpha: 0.6, beta: 0.4}
      views:
        - class_path: rbpipe.NStep
          init_args: {n: 3, gamma: 0.997}
      batch_size: 128
  collector:
    class_path: rbpipe.GymCollector
    init_args:
      env: CartPole-v1
      num_envs: 32
      warmup_steps: 1000
      steps_per_batch: 32
  batches_per_epoch: 1000

model:
  class_path: rbpipe.recipes.dqn.DQN
  init_args:
    network:
      class_path: rbpipe.recipes.networks.MLP
      init_args: {inputs: 4, outputs: 2, hidden: [128, 128]}
    learning_rate: 3e-3
    target_update_batches: 10
    exploration_batches: 1500
    beta_batches: 10_000

trainer:
  accelerator: cpu
  max_epochs: 25
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: dqn_prioritized_nstep}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: CartPole-v1
        num_envs: 20
        episodes: 20
        every_n_batches: 500
        stop_at_return: 490
