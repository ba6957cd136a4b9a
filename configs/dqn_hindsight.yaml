# Double DQN with hindsight goals on 20-bit flipping. The return is the share of episodes solved.
# For the same agent without them:
#   rbpipe fit --config configs/dqn_hindsight.yaml --data.buffer.views '[]'
seed_everything: 0

data:
  buffer:
    class_path: rbpipe.ReplayBuffer
    init_args:
      storage:
        class_path: rbpipe.LazyTensorStorage
        # New goals come from later in an episode, so each environment needs its own stream.
        init_args: {max_size: 200_000, ndim: 2}
      views:
        - class_path: rbpipe.Hindsight
          init_args:
            reward: rbpipe.recipes.bit_flipping.reward
            terminated: rbpipe.recipes.bit_flipping.terminated
      batch_size: 256
  collector:
    class_path: rbpipe.GymCollector
    init_args:
      env: rbpipe.recipes.bit_flipping:BitFlipping-v0
      num_envs: 32
      warmup_steps: 2000
      steps_per_batch: 32
  batches_per_epoch: 1000

model:
  class_path: rbpipe.recipes.dqn.DQN
  init_args:
    network:
      class_path: rbpipe.recipes.bit_flipping.GoalNetwork
      init_args: {bits: 20, hidden: [256]}
    learning_rate: 1e-3
    gamma: 0.9
    target_update_batches: 50
    exploration_batches: 1000
    final_epsilon: 0.1

trainer:
  accelerator: cpu
  max_epochs: 8
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: dqn_hindsight}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: rbpipe.recipes.bit_flipping:BitFlipping-v0
        num_envs: 50
        episodes: 100
        final_episodes: 1000
        every_n_batches: 500
        stop_at_return: 0.98
