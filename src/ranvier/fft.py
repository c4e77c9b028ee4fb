# The public face of `ops.fft`, so that `import ranvier.fft` works.
from ranvier.ops.fft import *
from ranvier.ops.fft import __all__ as __all__
from ranvier.ops.fft import __doc__ as __doc__
