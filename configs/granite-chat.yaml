# One user at a time: fastdeploy chat --config configs/granite-chat.yaml
model: ibm-granite/granite-3.1-1b-a400m-instruct
# The KV cache, earlier turns included, then never exceeds 0.4 GB.
max_model_len: 8192
max_num_seqs: 1
