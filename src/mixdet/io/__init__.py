"""Decoding of images, and decoding and encoding of video."""
