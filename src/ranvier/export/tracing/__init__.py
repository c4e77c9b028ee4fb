"""From a model to one program for any batch size and length, by tracing it at several."""
