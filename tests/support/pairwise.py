"""Which formats to build for which architectures. Their whole product takes too long for every run."""

import os
from itertools import product

from nvrtc_kernels.quant.formats import FORMATS

# `make test-full` sets this.
EVERY_PAIR = bool(os.environ.get("TEST_EVERY_PAIR"))


def traits(name):
    """What a format's kernels differ in."""
    format = FORMATS[name]
    return {
        ("decoder", format.module),
        ("bits", format.bits),
        ("block", format.block),
        ("zero point", format.has_zero_point),
        ("scale width", format.fields[:1] if format.group else ()),
    }


def pairwise(archs):
    """(format, arch) pairs in which every format occurs, and every trait meets every architecture."""
    covers = {(name, arch): {name, *product(traits(name), [arch])} for name, arch in product(FORMATS, archs)}
    if EVERY_PAIR:
        return list(covers)
    missing, chosen = set().union(*covers.values()), []
    while missing:
        chosen.append(max(covers, key=lambda pair: len(covers[pair] & missing)))
        missing -= covers[chosen[-1]]
    return chosen
