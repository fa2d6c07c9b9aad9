"""The sampler's logprobs against the trainer's, for the same tokens: `logprobs[trainer]`."""
