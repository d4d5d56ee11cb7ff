"""Gradient clipping that is exact on sparse gradients."""
