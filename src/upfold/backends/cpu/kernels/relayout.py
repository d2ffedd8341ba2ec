"""Copies that change which axis is contiguous."""

from dataclasses import dataclass

from upfold.backends.axes import NHWC, C, N, Order, X, Y, Z
from upfold.backends.cpu.codegen.builder import Builder
from upfold.backends.cpu.kernels.kernel import Arguments, Kernel, View, for_moving, vectors_between
from upfold.backends.cpu.kernels.shuffles import transpose, transpose_flat
from upfold.backends.cpu.llvm.emitter import CACHE_LINE
from upfold.backends.cpu.llvm.values import Int, Pointer


@dataclass(frozen=True)
class Relayout(Kernel):
    interleave: bool  # the direction
    width: int  # channels at a time: a vector, or all of them if that is fewer

    def emit(self, k: Builder, arguments: Arguments) -> None:
        source, box = for_moving(arguments.source, arguments.output)
        planes, pixels = (source, box) if self.interleave else (box, source)
        plane_step, pixel_step = planes.stride[C], pixels.stride[X]
        # Rows that follow each other with no gap on both sides make one long row.
        joined = planes.stride[Y].equals(box.length(X) * planes.item) & pixels.stride[Y].equals(
            box.length(X) * pixel_step
        )
        step = k.select(joined, box.length(Y), k.integer(1))
        length = box.length(X) * step
        by_vectors = length >= k.lanes
        if self.width < k.lanes:
            by_vectors &= pixels.is_dense(NHWC, k.integer(self.width))
        with box.positions((N, Z)) as position, k.repeat(box.lo[Y], box.hi[Y], step) as y:
            position |= {Y: y, X: box.lo[X]}
            plane_row, pixel_row = planes.address_at(position), pixels.address_at(position)
            with (
                k.when(by_vectors),
                vectors_between(k, box.lo[C], box.hi[C], self.width) as channel,
                k.repeat(0, length, k.lanes) as nominal,
            ):
                x = nominal.at_most(length - k.lanes)
                plane = plane_row + (channel * plane_step + x * planes.item)
                pixel = pixel_row + (x * pixel_step + channel * pixels.item)
                self._convert_block(k, (planes, plane, plane_step), (pixels, pixel, pixel_step))
            with k.when(~by_vectors), k.repeat(0, length) as x, k.repeat(box.lo[C], box.hi[C]) as c:
                ends = [
                    plane_row + (c * plane_step + x * planes.item),
                    pixel_row + (x * pixel_step + c * pixels.item),
                ]
                box.store(ends[self.interleave], source.load(ends[not self.interleave], 1), 1)

    def _convert_block(
        self, k: Builder, planes: tuple[View, Pointer, Int], pixels: tuple[View, Pointer, Int | int]
    ) -> None:
        """Converts a vector of pixels. Each side has a first address and the step to the next vector."""
        lanes, width = k.lanes, self.width
        if width < lanes:
            pixels = (*pixels[:2], lanes * pixels[0].item)
        (reader, source, source_step), (writer, target, target_step) = (
            (planes, pixels) if self.interleave else (pixels, planes)
        )
        vectors = []
        for _ in range(width):
            vectors.append(reader.load(source))
            if self.interleave:
                k.prefetch(source + 2 * CACHE_LINE, level=1)
            source += source_step
        if width == lanes:
            vectors = transpose(vectors)
        else:
            vectors = transpose_flat(vectors, *((width, lanes) if self.interleave else (lanes, width)))
        for vector in vectors:
            writer.store(target, vector)
            target += target_step


@dataclass(frozen=True)
class StridedCopy(Kernel):
    """From any strides, an element at a time."""

    order: Order

    def emit(self, k: Builder, arguments: Arguments) -> None:
        source, output = for_moving(arguments.source, arguments.output)
        *outer, inner = self.order
        with output.positions(outer) as position:
            origin, target = source.address_at(position), output.address_at(position)
            with k.repeat(output.lo[inner], output.hi[inner]) as index:
                output.store(
                    target + index * output.item, source.load(origin + index * source.stride[inner], 1), 1
                )
