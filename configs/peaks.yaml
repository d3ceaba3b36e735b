# Vendors' published dense TFLOP/s, for the MFU columns; float32 is without TF32.
# The first key that is found in a device's name counts, so the more specific come first.
H100 PCIe: {float32: 51, bfloat16: 756, float16: 756, float8: 1513}
H100 NVL: {float32: 60, bfloat16: 835, float16: 835, float8: 1671}
H200 NVL: {float32: 60, bfloat16: 835, float16: 835, float8: 1671}
H100: {float32: 67, bfloat16: 989, float16: 989, float8: 1979}
H200: {float32: 67, bfloat16: 989, float16: 989, float8: 1979}
B200: {bfloat16: 2250, float16: 2250, float8: 4500, float4: 9000}
A100: {float32: 19.5, bfloat16: 312, float16: 312}
L40S: {float32: 91.6, bfloat16: 362, float16: 362, float8: 733}
L4: {float32: 30.3, bfloat16: 121, float16: 121, float8: 242}
MI300X: {float32: 163.4, bfloat16: 1307, float16: 1307, float8: 2615}
