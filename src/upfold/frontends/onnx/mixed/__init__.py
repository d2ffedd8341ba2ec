"""ONNX models that upfold and ONNX Runtime run together. Only this package's modules need the latter."""
