"""Scoring on request: in a process of the user's, and over HTTP."""
