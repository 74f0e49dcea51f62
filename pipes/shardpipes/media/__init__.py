"""Decoding images and audio into tensors."""
