"""From token ids to new token ids, with static shapes."""
