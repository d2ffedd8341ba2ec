"""NVIDIA's warp-wide instructions in plain OpenCL C, after the fragment layouts in the PTX manual.

Lanes exchange their values through local memory, between barriers. That is only bearable under Oclgrind.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from opencl_forcing import LARGE_GPU, posing_as

from upfold.backends.gpu.codegen.builder import Builder
from upfold.backends.gpu.dialects.opencl import PORTABLE

FUNCTIONS = """
#define LANE (get_local_id(0) % 32)
#define OF_LANE(lane) (exchange + (get_local_id(0) - LANE + (lane)) * 6)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)

// Lanes 8i to 8i+7 name the rows of fragment i. Lane l gets word l % 4 of row l / 4.
uint4 load_fragments(__local uint *exchange, __local const uint *row, int count) {
  uint words[4] = {0, 0, 0, 0};
  SYNC;
  if (LANE < 8 * count) for (int i = 0; i < 4; i++) OF_LANE(LANE)[i] = row[i];
  SYNC;
  for (int i = 0; i < count; i++) words[i] = OF_LANE(8 * i + LANE / 4)[LANE % 4];
  return vload4(0, words);
}
#define load_4_fragments(row) load_fragments(exchange, row, 4)
#define load_2_fragments(row) load_fragments(exchange, row, 2).xy

float dot_float16(uint a, uint b) { return low_half(a) * low_half(b) + high_half(a) * high_half(b); }
float top(uint word, int bits) { return as_float(word >> (32 - bits) << (32 - bits)); }
float dot_float32(uint a, uint b) { return top(a, 19) * top(b, 19); }
float dot_bfloat16(uint a, uint b) { return top(a, 16) * top(b, 16) + as_float(a << 16) * as_float(b << 16); }
uint4 to_bfloat16(uint4 x) { return (x + 0x8000u) >> 16 | as_uint4(isnan(as_float4(x))) >> 17; }
uint4 remainders(uint4 a) {
  return to_bfloat16(a) << 16 | to_bfloat16(as_uint4(as_float4(a) - as_float4(a & 0xffffe000)));
}
int total(int4 v) { return v.x + v.y + v.z + v.w; }
int dot_uint8(uint a, uint b) { return total(convert_int4(as_uchar4(a)) * convert_int4(as_char4(b))); }
int dot_int8(uint a, uint b) { return total(convert_int4(as_char4(a)) * convert_int4(as_char4(b))); }

// Lane 4r+w has word w of both halves of the depth: for rows r and r+8 of a, and for column r of b.
#define PRODUCT(type, sum) \\
  sum##4 product_##type(__local uint *exchange, sum##4 sums, uint4 a, uint2 b) { \\
    sum added[4] = {0, 0, 0, 0}; \\
    SYNC; vstore4(a, 0, OF_LANE(LANE)); vstore2(b, 2, OF_LANE(LANE)); SYNC; \\
    for (int i = 0; i < 4; i++) for (int w = 0; w < 4; w++) { \\
      __local uint *row = OF_LANE(LANE / 4 * 4 + w) + i / 2; \\
      __local uint *column = OF_LANE((LANE % 4 * 2 + i % 2) * 4 + w) + 4; \\
      added[i] += dot_##type(row[0], column[0]) + dot_##type(row[2], column[1]); \\
    } \\
    return sums + vload4(0, added); \\
  }
PRODUCT(float32, float) PRODUCT(bfloat16, float) PRODUCT(float16, float)
PRODUCT(uint8, int) PRODUCT(int8, int)
#define multiply_float16(sums, a, b) product_float16(exchange, sums, a, b)
#define multiply_float32(sums, a, b) product_float32(exchange, sums, a, b)
#define multiply_bfloat16(sums, a, b) product_bfloat16(exchange, sums, a, b)
#define multiply_uint8(sums, a, b) product_uint8(exchange, sums, a, b)
#define multiply_int8(sums, a, b) product_int8(exchange, sums, a, b)

void start_copy(__local uint *to, __global const void *from, bool exists) {
  *(__local uint4 *)to = exists ? *(__global const uint4 *)from : (uint4)0;
}
#define end_copy_group()
#define await_copy_groups(pending)
"""


@contextmanager
def emulated_tensor_cores():
    finish = Builder.finish

    def with_exchange(k, description):
        kernel = finish(k, description)
        head, opening, body = kernel.source.partition("__kernel")
        body = body.replace("{", f"{{ __local uint exchange[{6 * kernel.threads}];", 1)
        return replace(kernel, source=head + opening + body)

    dialect = replace(PORTABLE, tensor_functions=FUNCTIONS)
    with posing_as(**LARGE_GPU, dialect=dialect), mock.patch.object(Builder, "finish", with_exchange):
        yield
