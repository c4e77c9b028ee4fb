"""One step: what it computes, its trace, and the compiled calls that take it."""
