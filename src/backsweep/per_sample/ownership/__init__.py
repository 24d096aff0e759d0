"""Which sample owns each token's cotangent, measured by scaled backward passes."""
