"""Every sampled token as evidence on the distribution that it was drawn from."""
