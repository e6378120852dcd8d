"""Bytes and files to events, and posteriors to bytes. Private."""
