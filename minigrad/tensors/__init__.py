"""The tensor, and the functions that make and combine tensors. Their public names are in `minigrad`."""
