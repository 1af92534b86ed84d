"""The `mixdet` command."""
