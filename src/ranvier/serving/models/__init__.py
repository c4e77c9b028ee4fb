"""Each kind of model as a server sees it: named arrays in, and named arrays out."""
