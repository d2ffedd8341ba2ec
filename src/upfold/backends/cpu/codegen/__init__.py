"""From Python to machine code: the IR builder, argument records and the compiler."""
