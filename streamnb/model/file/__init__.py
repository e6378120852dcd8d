"""The .snb format, its checks and its migrations."""
