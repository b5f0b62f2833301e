"""Requests, scheduling, KV block accounting and text. No tensors."""
