"""Side-by-side measurement of our kernels, the read floor and the peers. docs/performance.md gives the method."""
