"""Value rules, frames, the vocabulary and encoding: anything in, encoded rows out."""
