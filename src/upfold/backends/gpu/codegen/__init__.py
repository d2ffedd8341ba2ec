"""From Python to OpenCL C: values, the kernel builder, memory access and the dialects."""
