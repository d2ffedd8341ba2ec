"""upfold inside other people's programs."""
