"""What is refused at once, before memory or time is spent on it. Each is far above what real inputs need."""

FILE_BYTES = 2**29  # of a file that is read as text; weights have no limit
NESTING = 64  # levels of JSON
PROMPT_CHARACTERS = 2**24
TOKENS = 2**21  # in one row: its padding, its prompt and its new tokens
REPLAYED_TOKENS = 2**17  # in one row that the reference is given: its prompt and its new tokens
ROWS = 2**16  # in one batch, beams and samples included
RANKS = 2**10
LAYERS = 2**11
EXPERTS = 2**16
HEAD_SIZE = 2**14
