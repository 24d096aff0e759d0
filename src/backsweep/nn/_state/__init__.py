"""`Stateful`, which carries a layer's state between calls, and `reset`, `detach` and `keep`."""
