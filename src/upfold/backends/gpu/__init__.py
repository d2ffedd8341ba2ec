"""The GPU back end. Only `drivers` needs an optional package: the rest generates kernels as text."""
