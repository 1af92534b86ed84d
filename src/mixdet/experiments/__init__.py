"""The Snakemake workflow's plan, resource estimates, stages and figures."""
