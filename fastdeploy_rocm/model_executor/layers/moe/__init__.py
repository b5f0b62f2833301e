"""Mixture-of-Experts layers."""
