"""From the columns of a raw table to numbers and ids, on the host, for `nn.Features`."""
