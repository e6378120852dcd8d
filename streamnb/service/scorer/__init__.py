"""The scorer: events in, posteriors out."""
