"""From Python to machine code: the IR builder, argument records, the compiler and its disk cache."""
