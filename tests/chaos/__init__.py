"""The fault harness: real processes under load, audited by another client. See `make chaos`."""
