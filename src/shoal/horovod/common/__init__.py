"""What the modules for PyTorch and for TensorFlow share."""
