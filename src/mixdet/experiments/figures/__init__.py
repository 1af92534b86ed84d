"""Plots and reports, drawn from stored artifacts."""
