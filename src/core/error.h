// The exception that the C interface turns into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "alignloss.h"

namespace alignloss {

// Visible, so that one thrown in a backend's library is caught in the main one.
struct [[gnu::visibility("default")]] Error : std::runtime_error {
  Error(alignloss_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  alignloss_status status;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(alignloss_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ALIGNLOSS_INVALID_ARGUMENT, parts...);
}

}  // namespace alignloss
