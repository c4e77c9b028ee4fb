"""One module per library. Each has `prepare`, which gives a function that trains a job."""
