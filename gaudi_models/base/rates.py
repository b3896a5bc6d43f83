"""How often a healthy engine may fail each statistical test. The limits are set from these.

A night of 5,000 cases, of which 200 sample, then fails one of these less than once in a hundred.
"""

DIRECTION = 1e-6  # for a case, over all its directions
DRAWS = 1e-6  # for one test of one sampling; a sampled case has at most 20 of them
POWER = 0.9  # A fault counts as visible if it is caught this often.
