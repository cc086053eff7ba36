# The language model and both projectors on a v5p-128 (64 chips), on 16 rows of 32,768 tokens.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
seq_len: 32768
batch_size: 16
mesh: {context: 4}
learning_rate: 6.0e-6
