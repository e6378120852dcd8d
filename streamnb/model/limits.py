"""What one model may hold. Each limit is far above real use; docs/model.md lists them."""

# Squares of values, times weights, summed over a long stream, stay far below 1e308.
MAX_MAGNITUDE = 1e100
MIN_WEIGHT = 1e-15
MAX_WEIGHT = 1e15

MAX_NAME_LENGTH = 256
MAX_FEATURES = 4096
MAX_CLASSES = 1000
MAX_CATEGORIES = 256
MAX_COMPONENTS = 64
MAX_RESERVOIR = 100_000
