"""Code generators and their runtimes, one for each kind of device."""
