"""Mixture component identification (MCI): clustering a class's objects by visual similarity."""
