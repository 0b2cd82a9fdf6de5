"""Microbenchmarks of each op beside its peers, which `twinkle-mcore bench` runs."""
