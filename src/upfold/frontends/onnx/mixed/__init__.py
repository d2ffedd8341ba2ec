"""Cuts a model up into parts for upfold and for ONNX Runtime. `runtime.handover` runs them."""
