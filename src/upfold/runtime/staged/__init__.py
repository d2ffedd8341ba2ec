"""Networks whose sizes or settings are known only at run time."""
