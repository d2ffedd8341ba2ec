"""The mathematics that back ends share, in NumPy: no code is generated here."""
