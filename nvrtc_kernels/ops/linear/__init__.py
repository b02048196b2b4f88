"""y = x W^T + bias, with quantised W."""
