"""Reads the symbol tables of 64-bit ELF and Mach-O objects."""

import struct

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
_SYMBOL_SECTION = _SYMBOL_COMMAND = 2


def symbols(code):
    """For each name, whether the object defines it."""
    read = {ELF: _elf_symbols, MACH_O: _mach_o_symbols}[code[:4]]
    named = {code[start : code.index(0, start)].decode(): defined for start, defined in read(code)}
    return {name: defined for name, defined in named.items() if name}


def undefined_symbols(code):
    return [name for name, defined in symbols(code).items() if not defined]


def _elf_symbols(code):
    table, header_size, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, table + i * header_size) for i in range(count)]
    [(_, start, size, link)] = [section for section in sections if section[0] == _SYMBOL_SECTION]
    for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
        yield sections[link][1] + name, section != 0


def _mach_o_symbols(code):
    command = 32
    while (header := struct.unpack_from("<II", code, command))[0] != _SYMBOL_COMMAND:
        command += header[1]
    start, count, names = struct.unpack_from("<III", code, command + 8)
    for name, kind in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
        yield names + name, kind & 0x0E != 0
