"""The model topic: its format, publishing, watching and retention."""
