"""The learner: labelled events in, model versions out."""
