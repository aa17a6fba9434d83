"""Sweeps, studies and reports."""
