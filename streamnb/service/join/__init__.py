"""The joiner: events and their late labels in, labelled events out."""
