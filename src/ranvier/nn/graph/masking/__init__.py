"""How masks pass through layers, so that no result depends on what is padding."""
