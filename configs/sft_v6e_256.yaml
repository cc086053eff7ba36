# The language model and both projectors on a v6e-256, on 64 rows of 16,384 tokens.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
seq_len: 16384
batch_size: 64
mesh: {context: 4}
learning_rate: 6.0e-6
