# The buffer of examples/apex.py, on Ray. Each stream gets an actor.
# Needs `pip install '.[ray]'`. With no cluster to join, a local Ray starts on loopback.
buffer:
  class_path: rbpipe.RayReplayBuffer
  init_args:
    num_shards: 2
    storage:
      class_path: rbpipe.LazyTensorStorage
      init_args: {max_size: 100_000, ndim: 2, streams: 2}
    sampler:
      class_path: rbpipe.PrioritizedSampler
      init_args: {alpha: 0.6, beta: 0.4}
    views:
      - class_path: rbpipe.NStep
        init_args: {n: 3, gamma: 0.99}
    limiter:
      class_path: rbpipe.RateLimiter
      init_args: {samples_per_insert: 32, min_size: 1000, tolerance: 8192, timeout: 300}
    batch_size: 128
    prefetch: 2
