"""The only importer of kafka-python: record batches in, transactions out. Private."""
