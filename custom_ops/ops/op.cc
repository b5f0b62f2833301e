#include "op.h"

#include <algorithm>
#include <stdexcept>

#include "paddle/common/enforce.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fd {
namespace {

// Paddle turns only its own exception into the matching Python one.
[[noreturn]] void raise(common::ErrorCode code, const std::string& message) {
  throw common::enforce::EnforceNotMet(common::ErrorSummary(code, message), "fastdeploy_rocm", 0);
}

template <class Call>
auto translating_errors(const Call& call) {
  try {
    return call();
  } catch (const std::invalid_argument& error) {
    raise(common::ErrorCode::INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    raise(common::ErrorCode::RESOURCE_EXHAUSTED, "out of memory");
  }
}

class BufferAllocation : public phi::Allocation {
 public:
  BufferAllocation(Buffer buffer, size_t bytes)
      : phi::Allocation(buffer.get(), bytes, phi::CPUPlace()), buffer_(std::move(buffer)) {}

 private:
  Buffer buffer_;
};

template <class Allocate>
Tensor new_tensor(DataType dtype, const Shape& shape, const Allocate& allocate) {
  return translating_errors([&] {
    int64_t bytes = phi::SizeOf(dtype);
    for (int64_t length : shape) {
      require(length >= 0, "a tensor's shape is negative");
      if (__builtin_mul_overflow(bytes, length, &bytes)) throw std::bad_alloc();
    }
    const auto holder = std::make_shared<BufferAllocation>(allocate(bytes), bytes);
    return Tensor(std::make_shared<phi::DenseTensor>(
        holder, phi::DenseTensorMeta(dtype, common::make_ddim(shape))));
  });
}

template <class Lengths>
std::string describe(DataType dtype, const Lengths& shape) {
  std::string text;
  for (int64_t length : shape)
    text += (text.empty() ? "" : ", ") + (length == kAny ? "*" : std::to_string(length));
  return phi::DataTypeToString(dtype) + " [" + text + "]";
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) raise(common::ErrorCode::INVALID_ARGUMENT, message);
}

int64_t size(const Tensor& tensor, int axis) {
  const common::DDim& dims = tensor.dims();
  require(-dims.size() <= axis && axis < dims.size(), "an input has too few axes");
  return dims[axis < 0 ? axis + dims.size() : axis];
}

void* address(const Tensor& tensor) {
  require(tensor.is_cpu(), "an input is not on the CPU");
  return tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr;
}

void* checked_address(const Tensor& tensor, const char* name, DataType dtype,
                      std::initializer_list<int64_t> shape) {
  const common::DDim& dims = tensor.dims();
  const auto matches = [](int64_t wanted, int64_t found) {
    return wanted == kAny || wanted == found;
  };
  if (tensor.dtype() != dtype ||
      !std::equal(shape.begin(), shape.end(), dims.Get(), dims.Get() + dims.size(), matches)) {
    raise(common::ErrorCode::INVALID_ARGUMENT, std::string(name) + " must be " +
                                                   describe(dtype, shape) + ", not " +
                                                   describe(tensor.dtype(), tensor.shape()));
  }
  return address(tensor);
}

Tensor new_output(DataType dtype, const Shape& shape) {
  BufferPool& pool = recording ? *recording->pool : shared_pool();
  return new_tensor(dtype, shape, [&](size_t bytes) { return pool.allocate(bytes); });
}

Tensor new_zeros(DataType dtype, const Shape& shape) {
  return new_tensor(dtype, shape, allocate_zeros);
}

void run(std::function<void()> call) {
  translating_errors(call);
  if (recording) recording->graphs.back().push_back(std::move(call));
}

}  // namespace fd
