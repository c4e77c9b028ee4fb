"""What a model is made of and run by: its plan, passes over it, masks, traces and views."""
