"""The typed graph with symbolic sizes: its values, operators, builder and passes."""
