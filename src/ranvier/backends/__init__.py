"""The built-in backends. `core.devices` finds each by name and imports it on first use."""
