// How the ops and the plugin raise a Python exception.
#pragma once

#include <string>

#include "paddle/common/enforce.h"

namespace fd {

// Paddle turns only its own exception into the matching Python one.
struct PaddleError : common::enforce::EnforceNotMet {
  PaddleError(common::ErrorCode code, const std::string& message)
      : EnforceNotMet(common::ErrorSummary(code, message), __FILE__, __LINE__) {
    // Paddle adds a place in the source, which helps only those who asked for a C++ stack.
    if (common::enforce::GetCallStackLevel() <= 1) set_error_str(message);
  }
};

[[noreturn]] inline void raise(common::ErrorCode code, const std::string& message) {
  throw PaddleError(code, message);
}

}  // namespace fd
