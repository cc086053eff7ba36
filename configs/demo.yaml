# What `python -m launch.train` runs without --model and --data: a small model, every part of it from scratch.
steps: 200
seq_len: 256
batch_size: 4
max_buckets: 1
learning_rate: 3.0e-3
freeze: []
recompute: none
eval_every: 100
checkpoint_every: 100
