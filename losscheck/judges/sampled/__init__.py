"""Every sampled token as evidence on the law that it was drawn from."""
