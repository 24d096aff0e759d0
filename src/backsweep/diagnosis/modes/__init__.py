"""The gradient modes, the finite differences that test their values, and how one is run."""
