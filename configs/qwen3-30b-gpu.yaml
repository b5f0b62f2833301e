# Qwen3-30B in bf16 on one GPU of 96 GB or more. With 48 GB, add --quantization wint8.
model: Qwen/Qwen3-30B-A3B
device: rocm
max_model_len: 32768
max_num_seqs: 128
