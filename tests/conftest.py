from hypothesis import HealthCheck, settings

# Seeded and quick. There is no deadline because the first example pays for compiling kernels.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
