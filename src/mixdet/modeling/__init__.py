"""The model's parameters and inference: mixtures, filter bank, parts and box refinement."""
