"""What a loop can do between steps: validate, watch a figure, save, log and show."""
