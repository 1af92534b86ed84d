"""Mixture component learning (MCL): a latent SVM with one filter for each component."""
