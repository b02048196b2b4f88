// libcu++ declares the fixed-width integers and their limits for NVRTC.
#pragma once
#include <cuda/std/cstdint>
