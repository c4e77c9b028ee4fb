# The public face of `ops.fft`, so that `import ranvier.fft` works.
from ranvier.core import exports
from ranvier.ops.fft import *
from ranvier.ops.fft import __doc__ as __doc__

exports.publish(globals())
