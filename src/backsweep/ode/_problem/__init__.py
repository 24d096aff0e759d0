"""What a solve is given: the arguments, checked, and what inspection finds in the functions."""
