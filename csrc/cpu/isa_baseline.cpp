// The kernels for any CPU: the compiler maps 128-bit vectors to SSE2 or NEON.
#include "kernels.h"

#define TWINKLE_LANES 4
namespace twinkle::baseline {
#include "all_ops.h"
}
