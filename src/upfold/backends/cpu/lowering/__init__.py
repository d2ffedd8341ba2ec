"""From the graph's nodes to stages: which kernels compute each operator, and at what cost."""
