"""One rank: from a step's chunks of tokens to sampled ids. Owns the KV tensors."""
