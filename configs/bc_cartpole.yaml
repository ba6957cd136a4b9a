# Behaviour cloning of recorded CartPole episodes:
#   rbpipe fit --config configs/bc_cartpole.yaml --data.dataset expert.npz
seed_everything: 0

data:
  val_fraction: 0.1
  sampler: rbpipe.SamplerWithoutReplacement
  batch_size: 256

model:
  class_path: rbpipe.recipes.bc.BehaviorCloning
  init_args:
    network:
      class_path: rbpipe.recipes.networks.MLP
      init_args: {inputs: 4, outputs: 2, hidden: [64, 64]}
    learning_rate: 1e-3

trainer:
  accelerator: cpu
  max_epochs: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: bc_cartpole}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: CartPole-v1
        num_envs: 20
        episodes: 20
        every_n_batches: 100
