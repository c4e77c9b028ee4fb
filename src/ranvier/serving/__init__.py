"""Answering many callers with one model: in this process, or over HTTP."""

from ranvier.core import exports
from ranvier.serving.application import app as app
from ranvier.serving.batching import Serving as Serving
from ranvier.serving.errors import BusyError as BusyError
from ranvier.serving.errors import ClosedError as ClosedError
from ranvier.serving.worker import Stats as Stats

exports.publish(globals())
