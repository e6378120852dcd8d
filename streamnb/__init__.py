"""A streaming naive Bayes classifier."""
