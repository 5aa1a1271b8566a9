// Which batches cuDNN may take.
#pragma once

#include "core/backend.h"

namespace alignloss::cuda {

// cuDNN's result is kept only if each frame's occupancy is this near to 1.
constexpr float kCudnnSlack = 1e-3f;

BackendChoice choose_backend(const Problem& problem);

}  // namespace alignloss::cuda
