// Finds a ROCm library at run time, so that nothing we build depends on one being installed.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <vector>

namespace fd {

// Never closed: the runtime has threads and exit handlers of its own.
class RocmLibrary {
 public:
  // Opens the first of `names` in $ROCM_PATH/lib, on the loader's path, or in /opt/rocm/lib.
  RocmLibrary(std::initializer_list<const char*> names, int flags) {
    std::vector<std::string> folders = {"", "/opt/rocm/lib/"};
    const char* root = std::getenv("ROCM_PATH");
    if (root && *root) folders.insert(folders.begin(), std::string(root) + "/lib/");
    for (const std::string& folder : folders) {
      for (const char* name : names) {
        path_ = folder + name;
        handle_ = dlopen(path_.c_str(), flags);
        if (handle_) {
          error_.clear();
          return;
        }
        // A library that is there but broken says more than the names that are absent.
        const std::string reason = dlerror();
        const bool absent = folder.empty() ? reason.rfind(path_ + ": cannot open", 0) == 0
                                           : access(path_.c_str(), F_OK) != 0;
        if (!absent && error_.empty()) error_ = "cannot load " + path_ + ": " + reason;
      }
    }
    if (error_.empty())
      error_ = std::string(names.end()[-1]) +
               " is not in $ROCM_PATH/lib, on the loader's path or in /opt/rocm/lib";
  }

  template <class Function>
  void find(const char* name, Function** function) {
    if (!error_.empty()) return;
    *function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (!*function) error_ = path_ + " is too old: it has no " + name;
  }

  // Empty if the library opened and had every function asked for.
  const std::string& error() const { return error_; }

 private:
  void* handle_ = nullptr;
  std::string path_, error_;
};

}  // namespace fd
