"""Turns nodes of a graph that `torch.compile` has traced into upfold's graph."""
