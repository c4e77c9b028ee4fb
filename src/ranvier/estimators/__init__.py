"""Neural networks as scikit-learn's estimators, for arrays and raw frames."""

from ranvier.core import errors, exports

try:
    import sklearn  # noqa: F401
except ImportError:
    # `from ranvier import *` imports this module too, so only its classes are refused.
    def __getattr__(name: str) -> object:
        if name in ("Classifier", "Regressor"):
            raise errors.MissingExtraError.of(f"estimators.{name}", "sklearn")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

else:
    from ranvier.estimators import network
    from ranvier.estimators.classifier import Classifier as Classifier
    from ranvier.estimators.regressor import Regressor as Regressor

    exports.publish(globals(), pickled=[network.EncodedRows, network.TunedDropout])
