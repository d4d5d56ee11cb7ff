"""The TensorBoard tab. Nothing here may import torch or Lightning."""
