# The language model and both projectors on 8 H100s, at 64 rows of 4,096 an update. Smaller moments leave room to
# recompute less, and the update's cost is spread over more tokens.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
seq_len: 4096
batch_size: 64
accumulation: 8
recompute: selective
optimizer: {moments_dtype: bfloat16}
learning_rate: 6.0e-6
