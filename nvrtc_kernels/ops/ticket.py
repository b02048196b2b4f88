"""How CTAs signal each other through scratch memory that nobody has cleared.

A flag is set when it holds the ticket, a random number, which junk does not. The kernel clears it again after use.
"""

import secrets

TICKET = secrets.randbits(62) | 1 << 62
