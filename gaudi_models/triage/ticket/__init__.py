"""A ticket for the card's makers: one call of a fused op that is wrong, with all that they need to see it."""
