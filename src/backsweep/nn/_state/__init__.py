"""`Stateful`, which carries a layer's state between calls."""
