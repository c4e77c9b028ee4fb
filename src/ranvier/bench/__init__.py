"""Measure functions against each other, and a backend against the reference."""

from ranvier.bench.comparison import compare
from ranvier.bench.report import Report, Statistics

__all__ = ["Report", "Statistics", "compare"]
