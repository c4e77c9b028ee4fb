"""Measure functions against each other, and a backend against the reference."""

from ranvier.bench.comparison import compare as compare
from ranvier.bench.report import Report as Report
from ranvier.bench.report import Statistics as Statistics
from ranvier.core import exports

exports.publish(globals())
