"""What the linear op, the experts and mm_fp4 share."""
