// Brings labels and lengths from the host to the device.
#pragma once

#include "core/arena.h"
#include "core/problem.h"

namespace alignloss::cuda {

void upload_words(const int32_t* words, int64_t count, int32_t* destination, void* stream);

class IntegerUpload {
 public:
  IntegerUpload(const Problem& problem, Arena& workspace);

  // Returns the same problem with its integers on the device.
  Problem enqueue() const;

 private:
  const Problem& problem_;
  int64_t longest_;
  int32_t* destination_;
};

}  // namespace alignloss::cuda
