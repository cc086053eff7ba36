# The language model and both projectors on 8 H100s, at 4,096 tokens a GPU.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
seq_len: 4096
batch_size: 8
learning_rate: 6.0e-6
