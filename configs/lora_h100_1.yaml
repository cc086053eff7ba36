# Adapters on the language model on one H100, at 4,096 tokens.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
seq_len: 4096
batch_size: 1
lora: {rank: 16}
learning_rate: 1.0e-4
