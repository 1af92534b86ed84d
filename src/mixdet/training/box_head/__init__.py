"""Training a detector on the backbone: the box head, its mixtures and their calibration."""
