"""From a prompt to a language model's text."""
