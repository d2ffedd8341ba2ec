"""The OpenCL back end: kernels generated as OpenCL C, and run through PyOpenCL.

Nothing is imported here, so that the generators work without that optional package.
"""
