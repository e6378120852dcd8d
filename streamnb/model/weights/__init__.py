"""How far to trust each term of the logit, learned online."""
