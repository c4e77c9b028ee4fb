"""How a run uses the machine: its devices, its processes and their signals."""
