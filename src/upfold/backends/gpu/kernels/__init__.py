"""Kernel generators. Channels and taps are constants in their code; batch and spatial sizes are not."""
