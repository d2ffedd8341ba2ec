"""What users call: layers, functions and models."""
