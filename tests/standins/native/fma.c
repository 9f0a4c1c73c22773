/* NumPy has no fused multiply-add, so the PTX interpreter borrows libm's, which rounds once. */
#include <math.h>
#include <stddef.h>

/* `rows` holds a, b and c, each `count` long. The result replaces a. */
void standin_fma32(float *rows, size_t count) {
    for (size_t i = 0; i < count; i++) rows[i] = fmaf(rows[i], rows[count + i], rows[2 * count + i]);
}

void standin_fma64(double *rows, size_t count) {
    for (size_t i = 0; i < count; i++) rows[i] = fma(rows[i], rows[count + i], rows[2 * count + i]);
}
