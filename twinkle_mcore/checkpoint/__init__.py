"""Adapters, full models and training state on disk."""
