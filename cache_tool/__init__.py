"""The nvrtc-kernels command: argument parsing and printing."""
