"""What every role runs on: supervision, election, transactions, topics, metrics and probes."""
