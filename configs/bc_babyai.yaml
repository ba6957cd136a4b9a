# Behaviour cloning of BabyAI's bot, from the image and the written mission:
#   python examples/record_babyai.py
#   rbpipe fit --config configs/bc_babyai.yaml
seed_everything: 0

data:
  dataset: babyai/goto-local-v0
  dataset_options: {download: false}
  val_fraction: 0.05
  batch_size: 128

model:
  class_path: rbpipe.recipes.bc.BehaviorCloning
  init_args:
    network: rbpipe.recipes.babyai.MissionNetwork
    learning_rate: 2e-3

trainer:
  accelerator: cpu
  max_epochs: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: bc_babyai}
  callbacks:
    - class_path: rbpipe.recipes.evaluation.Evaluation
      init_args:
        env: minigrid:BabyAI-GoToLocal-v0
        episodes: 30
        final_episodes: 500
        every_n_batches: 500
