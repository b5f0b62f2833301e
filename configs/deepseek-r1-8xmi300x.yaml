# DeepSeek-R1 in FP8 on eight MI300X of 192 GB. Each GPU is a replica of attention.
model: deepseek-ai/DeepSeek-R1
device: rocm
data_parallel_size: 8
enable_expert_parallel: true
enable_eplb: true
num_redundant_experts: 16
max_model_len: 65536
max_num_seqs: 128
max_num_batched_tokens: 2048
max_concurrency: 2048
