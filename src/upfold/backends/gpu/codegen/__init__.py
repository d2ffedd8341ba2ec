"""From Python to OpenCL C: values, the kernel builder and memory access."""
