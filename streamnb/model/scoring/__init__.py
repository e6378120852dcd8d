"""Exact and compiled predictors, and their explanations."""
