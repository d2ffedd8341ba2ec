"""Keeps built programs in upfold's cache, where the driver is not known to have one of its own."""

from collections.abc import Sequence
from contextlib import suppress

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from upfold.backends.gpu.drivers.opencl.pyopencl_caches import build_program
from upfold.backends.object_cache import ObjectCache, object_key


def cached_program(context: cl.Context, device: cl.Device, source: str, options: Sequence[str]) -> cl.Program:
    if has_src_build_cache(device):
        return build_program(context, device, source, options)
    maker = (
        device.platform.name,
        device.platform.version,
        device.name,
        device.version,
        device.driver_version,
    )
    cache, key = ObjectCache(), object_key(repr((maker, options, source)))
    if binary := cache.read(key):
        # A driver may change and keep its version.
        with suppress(cl.Error):
            return build_program(context, device, binary, options)
    program = build_program(context, device, source, options)
    with suppress(cl.Error):
        cache.write(key, program.binaries[program.devices.index(device)])
    return program
