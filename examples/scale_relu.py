import numpy as np

import gompute_py as g


@g.map
def scale_relu(x: g.f32, *, scale: g.f32) -> g.f32:
    y = x * scale
    return y if y > 0 else 0


data = np.array([-1, 2, -3, 4], dtype=np.float32)
with g.AutoKernel(scale_relu) as kernel:  # CUDA, then HIP, then the CPU
    kernel.run(data, scale=2)  # in place
    print(data)  # [0. 4. 0. 8.]
    print("ran on", kernel.selected())
    print(kernel.explain())
