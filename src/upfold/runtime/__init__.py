"""From a graph to a run on a device: the callers' arguments and arrays, programs, and their reports."""
