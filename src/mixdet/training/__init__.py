"""Training: the solver, clustering (MCI), the latent SVM (MCL), parts, and the pipeline."""
