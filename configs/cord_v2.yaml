# Receipts to tagged fields: adapters on CORD-v2, which the Hub provides. 800 receipts to train on, 100 to evaluate.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
data: hf://naver-clova-ix/cord-v2:train
eval_data: hf://naver-clova-ix/cord-v2:validation
steps: 400
seq_len: 4096
batch_size: 8
lora: {rank: 16}
learning_rate: 1.0e-4
