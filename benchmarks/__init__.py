"""Measurements. Each module rewrites one file in reports/."""
