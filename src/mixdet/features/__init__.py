"""Feature extraction: HOG, colour and backbone channels, pyramids, tiling and mosaics."""
