"""Layer patterns mean what Python's own modules say, whatever is remembered between names."""

import fnmatch
import re

from hypothesis import given
from hypothesis import strategies as st

from nvrtc_kernels.checkpoints.patterns import Patterns


def texts(pieces, most):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=most).map("".join)


expressions = texts(["a", "1", ".", ".*", r"\.", r"\d", "[0-9]", "[0-1]", "(?!2)", r"\N{DIGIT TWO}", "$"], 3)
keys = (expressions | st.just("(?P<x>.)(?P=x)")).map("re:".__add__) | texts(["a", "1", "?", "*", "[!2]"], 3)


def matches(key, name):
    if key.startswith("re:"):
        return re.match(key[3:], name)
    return fnmatch.fnmatchcase(name, key) or fnmatch.fnmatchcase(name, f"{key}.*")


@given(st.lists(keys, min_size=1, max_size=3, unique=True), st.lists(texts("a.012", 3), min_size=30, max_size=30))
def test_the_first_pattern_that_matches_wins(keys, names):
    patterns = Patterns({key: key for key in keys}, lambda name: [name])
    for name in names:
        assert patterns.first_match(name) == next((key for key in keys if matches(key, name)), None)
