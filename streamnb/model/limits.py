"""What one model may hold. Each limit is far above real use; docs/model.md lists them."""

# Squares of values, times weights, summed over a long stream, stay far below 1e308.
MAX_MAGNITUDE = 1e100
MIN_WEIGHT = 1e-15
MAX_WEIGHT = 1e15

MAX_NAME_LENGTH = 256
MAX_FEATURES = 4096
MAX_CLASSES = 1000
# All class names together, as JSON. Each posterior and each snapshot's manifest must hold them.
MAX_CLASS_BYTES = 256 * 1024
# Features times classes, at the default number of mixture components.
MAX_PAIRS = 1_000_000

MAX_COMPONENTS = 64
MAX_RESERVOIR = 100_000

# Reaching these refuses nothing: from then on the model keeps a sample.
MAX_CATEGORIES = 1024  # For each feature and class.
MAX_SUPPORT = 2**23  # Support points and categories in the whole model.

# Above what the limits on pairs and support add up to; no larger model is ever decompressed.
MAX_MODEL_BYTES = 2**31 - 1

# What a stored count of events, value, knot and sum of weights may be.
MOST_EVENTS = 2**53
VALUE = (-2 * MAX_MAGNITUDE, 2 * MAX_MAGNITUDE)
FENCES = (-1e3 * MAX_MAGNITUDE, 1e3 * MAX_MAGNITUDE)  # Knots may lie far beyond the values.
COUNT = (0.0, MAX_WEIGHT * MOST_EVENTS)
