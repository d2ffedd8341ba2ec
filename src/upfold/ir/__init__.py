"""The graph of operators, its rewrites, and the placing of its tensors in memory."""
