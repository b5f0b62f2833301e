# Many unrelated prompts: fastdeploy bench throughput --config configs/granite-batch.yaml
model: ibm-granite/granite-3.1-1b-a400m-instruct
max_model_len: 4096
# A step reads each expert once, however many sequences share it.
max_num_seqs: 128
# Blocks of finished requests are reused at once, so memory follows the running ones alone.
enable_prefix_caching: false
