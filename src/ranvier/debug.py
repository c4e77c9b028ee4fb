# The public face of `transforms.debug`, so that `import ranvier.debug` works.
from ranvier.core import exports
from ranvier.transforms.debug import *
from ranvier.transforms.debug import __doc__ as __doc__

exports.publish(globals())
