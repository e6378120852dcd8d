"""The learner, the scorer and the joiner, with decisions kept apart from I/O. Private."""
