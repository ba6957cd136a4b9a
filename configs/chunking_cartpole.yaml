# Cloning of recorded CartPole episodes by a policy that predicts four actions at a time:
#   rbpipe fit --config configs/chunking_cartpole.yaml --data.dataset expert.npz
seed_everything: 0

data:
  val_fraction: 0.1
  sampler: rbpipe.SamplerWithoutReplacement
  batch_size: 256
  views:
    - class_path: rbpipe.Select
      init_args:
        keys: [observation, action]
    - class_path: rbpipe.Window
      init_args:
        offsets:
          action: [0, 1, 2, 3]

model:
  class_path: rbpipe.recipes.chunking.ActionChunking
  init_args:
    network:
      class_path: rbpipe.recipes.networks.MLP
      init_args: {inputs: 4, outputs: 8, hidden: [128, 128]}  # 4 steps of 2 actions
    chunk_size: 4
    learning_rate: 3e-3

trainer:
  accelerator: cpu
  max_epochs: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: chunking_cartpole}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: CartPole-v1
        num_envs: 20
        episodes: 20
        every_n_batches: 200
        state_shape: [4, 2]  # what earlier chunks said of the next 4 steps
