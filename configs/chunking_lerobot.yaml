# A policy that predicts eight actions from a camera and the robot's state. Frames are decoded from
# the dataset's videos as batches need them. Needs `pip install av pyarrow`.
#   python examples/record_lerobot.py
#   rbpipe fit --config configs/chunking_lerobot.yaml
seed_everything: 0

data:
  dataset: runs/reach
  dataset_options:
    fields: [observation, action]
  val_fraction: 0.1
  batch_size: 64
  prefetch: 2
  views:
    - class_path: rbpipe.Window
      init_args:
        offsets:
          action: {start: 0, stop: 8}
  transform:
    class_path: rbpipe.Normalize
    init_args:
      modes: {observation.state: mean_std, action: mean_std}

model:
  class_path: rbpipe.recipes.visuomotor.VisuomotorChunking
  init_args:
    cameras: [top]
    state_size: 2
    action_size: 2
    chunk_size: 8

trainer:
  max_epochs: 8
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: chunking_lerobot}
