"""Training the second stage: multi-scale parts and the structure kernel (Wang et al., 2012)."""
