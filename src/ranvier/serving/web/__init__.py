"""HTTP: the protocols, what guards them, and the server. Only this needs the `serve` extra."""
