"""What the dense GEMMs' plans share."""

MAX_ROWS = 2**24
_LAST_BUCKET = 16384


def bucket_of(rows: int) -> int:
    """Calls in one bucket get the same kernel."""
    if not 0 <= rows <= MAX_ROWS:
        raise ValueError(f"x has {rows} rows; the limit is {MAX_ROWS}")
    return 8 if rows <= 8 else min(rows + 15 & -16, _LAST_BUCKET)
