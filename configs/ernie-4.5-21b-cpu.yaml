# ERNIE-4.5-21B on a CPU with 24 GB of free memory.
model: baidu/ERNIE-4.5-21B-A3B-PT
device: cpu
quantization: wint4
max_model_len: 8192
max_num_seqs: 16
