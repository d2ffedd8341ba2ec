"""Runs a model whose parts take turns in upfold and in ONNX Runtime. Importing it needs the latter."""
