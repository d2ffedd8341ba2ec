"""Plain OpenCL 1.2."""

from upfold.backends.gpu.dialects import Dialect

# OpenCL 1.2 can store float16 without any extension, but not compute in it.
PORTABLE = Dialect("""
float low_half(uint word) { return vload_half(0, (const half *)&word); }
float high_half(uint word) { return vload_half(1, (const half *)&word); }
uint halves(float low, float high) {
  uint word;
  vstore_half2_rte((float2)(low, high), 0, (half *)&word);
  return word;
}
""")

EXACT_DIVISION = "float divide(float a, float b) { return a / b; }"
# Plain OpenCL allows an error of 2.5 units, which would change 8-bit results. The remainder mends it.
MENDED_DIVISION = """
float divide(float a, float b) {
  float quotient = a / b, mended = quotient + fma(-quotient, b, a) / b;
  return (as_int(mended) & 0x7f800000) < 0x7f800000 ? mended : quotient;
}"""
