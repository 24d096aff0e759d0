"""Whether one sample's data reaches another's loss, so that clipping could not bound it."""
