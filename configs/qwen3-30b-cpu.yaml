# Qwen3-30B on a CPU with 24 GB of free memory.
model: Qwen/Qwen3-30B-A3B
device: cpu
quantization: wint4
max_model_len: 8192
max_num_seqs: 16
