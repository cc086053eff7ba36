# Multiple-choice questions on 10 s clips with sound: adapters on VALOR32K-AVQA, for one pass.
# The folder valor32k_avqa/ holds the annotations, videos/ID_START_END.mp4 and audio/ID_START_END.wav.
model: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
data: valor32k_avqa/combined_dataset_train_flattened.json
eval_data: valor32k_avqa/combined_dataset_val_flattened.json
eval_every: 2000
skip_bad_rows: true  # some clips can no longer be downloaded
seq_len: 8192
batch_size: 8
lora: {rank: 16}
learning_rate: 1.0e-4
