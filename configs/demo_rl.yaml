# What `python -m launch.rl` runs without --model and --data: a model that only guesses learns to name colours.
reward: exact_match
steps: 100
seq_len: 64
max_new_tokens: 3
batch_size: 64
grpo: {group_size: 4, kl_weight: 0.05}
learning_rate: 1.0e-3
optimizer: {warmup_share: 0.15}
recompute: none
eval_every: 25
