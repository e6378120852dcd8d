"""The enricher: raw events in, and the same events with their keys' history out."""
