"""Topic classes, diseased shares and their progress over time."""
