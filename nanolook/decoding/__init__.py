"""The decode loop and its parts: requests, sampling, prefill, and running the model."""
