# The public face of `core.tree`, so that `import ranvier.tree` works.
from ranvier.core import exports
from ranvier.core.tree import *
from ranvier.core.tree import __doc__ as __doc__
from ranvier.ops.raveling import ravel as ravel

exports.publish(globals())
