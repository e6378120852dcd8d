"""Running statistics of each key's past events, as features. No Kafka."""
