# GRPO on the language model and both projectors on 16 H100s: 8 prompts x 8 replies a step, of up to 8,192 tokens.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
reward: exact_match
seq_len: 8192
max_new_tokens: 4096
batch_size: 64
accumulation: 4
grpo: {group_size: 8}
learning_rate: 1.0e-6
