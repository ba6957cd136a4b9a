# Double DQN on Pong. Needs `pip install ale-py`.
# Each frame is stored once and compressed, so a million steps take a few hundred MB, and not 7 GB.
seed_everything: 0

data:
  buffer:
    class_path: rbpipe.ReplayBuffer
    init_args:
      storage:
        class_path: rbpipe.LazyTensorStorage
        init_args: {max_size: 1_000_000, ndim: 2, share_next: true, compress: [observation]}
      views:
        - class_path: rbpipe.FrameStack
          init_args: {key: observation, n: 4}
      batch_size: 32
      prefetch: 2
  collector:
    class_path: rbpipe.GymCollector
    init_args:
      # With num_envs, this is ALE's own vector environment. It skips and pools frames, scales
      # them to 84 x 84 grey, and clips rewards.
      env: ale_py:ALE/Pong-v5
      num_envs: 4
      env_kwargs: {stack_num: 1}
      frame_stack: 4
      warmup_steps: 20_000
      steps_per_batch: 4
  batches_per_epoch: 50_000

model:
  class_path: rbpipe.recipes.dqn.DQN
  init_args:
    network:
      class_path: rbpipe.recipes.networks.AtariNetwork
      init_args: {outputs: 6, frames: 4}
    learning_rate: 1e-4
    gamma: 0.99
    target_update_batches: 250
    final_epsilon: 0.01
    exploration_batches: 250_000

trainer:
  devices: 1
  max_epochs: 50
  gradient_clip_val: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: dqn_atari}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: ale_py:ALE/Pong-v5
        num_envs: 4
        env_kwargs: {stack_num: 1, reward_clipping: false}
        frame_stack: 4
        episodes: 4
        final_episodes: 20
        every_n_batches: 25_000
