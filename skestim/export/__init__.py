"""Write a fitted model as ONNX."""
