# DeepSeek-R1 in FP8 on eight MI355X of 288 GB. Each GPU is a replica of attention.
model: deepseek-ai/DeepSeek-R1
device: rocm
data_parallel_size: 8
enable_expert_parallel: true
enable_eplb: true
num_redundant_experts: 32
max_num_seqs: 256
num_max_dispatch_tokens_per_rank: 256
max_num_batched_tokens: 4096
max_concurrency: 4096
