# ERNIE-4.5-21B in bf16 on one GPU of 64 GB or more. With 48 GB, add --quantization wint8.
model: baidu/ERNIE-4.5-21B-A3B-PT
device: rocm
max_model_len: 32768
max_num_seqs: 128
