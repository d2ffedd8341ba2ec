"""The primitives: the operators that back ends have kernels for. Each file holds all the facts of one."""
