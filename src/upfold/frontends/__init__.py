"""From a model file to a graph, and nothing else."""
