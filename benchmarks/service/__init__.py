"""The service's speed beside its peers, on one real broker: `python -m benchmarks.service`."""
