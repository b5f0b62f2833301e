# A server for a few people on a CPU: fastdeploy serve --config configs/granite-serve.yaml
model: ibm-granite/granite-3.1-1b-a400m-instruct
served_model_name: granite
port: 8000
# To serve other machines, set host to 0.0.0.0 and put a key in FD_API_KEY.
host: 127.0.0.1
max_model_len: 8192
max_num_seqs: 16
# A new prompt holds up running streams for one chunk of this size at a time.
max_num_batched_tokens: 128
# Beyond this, a client is better served by a quick 429.
max_concurrency: 64
