# The language model and both projectors on 16 H100s, on one row of 262,144 tokens.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
seq_len: 262144
batch_size: 1
mesh: {tensor: 4, context: 4}
learning_rate: 6.0e-6
