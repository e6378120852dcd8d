"""A private Apache Kafka and the demo that runs on it. Private."""
