"""What differs by operating system. No other package asks which one this is.

These modules import nothing else of Ranvier, and report a failure as an `OSError`.
"""

import sys

#: Code that was compiled under one name cannot run under another.
NAME = sys.platform
