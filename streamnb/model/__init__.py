"""The classifier. It knows nothing of Kafka or the clock. Private: import from `streamnb`."""
