"""What builds and launches kernels, and owns a device's memory."""
