# Implicit Q-learning from recorded Pendulum episodes of mixed quality:
#   python examples/record_pendulum.py
#   rbpipe fit --config configs/iql_pendulum.yaml
seed_everything: 0

data:
  dataset: runs/pendulum.npz
  val_fraction: 0.05
  batch_size: 256

model:
  class_path: rbpipe.recipes.iql.IQL
  init_args:
    observation_size: 3
    action_size: 1
    max_action: 2.0
    hidden: [128, 128]
    learning_rate: 1e-3
    gamma: 0.98
    target_rate: 0.02

trainer:
  accelerator: cpu
  max_epochs: 45
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: iql_pendulum}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: Pendulum-v1
        num_envs: 20
        episodes: 20
        every_n_batches: 1000
