# The public face of `ops.random`, so that `import ranvier.random` works.
from ranvier.core import exports
from ranvier.ops.random import *
from ranvier.ops.random import __doc__ as __doc__

exports.publish(globals())
