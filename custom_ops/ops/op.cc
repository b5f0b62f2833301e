#include "op.h"

#include <algorithm>
#include <stdexcept>

#include "device/raise.h"
#include "graph.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"

namespace fd {
namespace {

class BufferAllocation : public phi::Allocation {
 public:
  BufferAllocation(Buffer buffer, size_t bytes, const phi::Place& place)
      : phi::Allocation(buffer.get(), bytes, place), buffer_(std::move(buffer)) {}

 private:
  Buffer buffer_;
};

int64_t bytes_of(DataType dtype, const Shape& shape) {
  int64_t bytes = phi::SizeOf(dtype);
  for (int64_t length : shape) {
    require(length >= 0, "a tensor's shape is negative");
    if (__builtin_mul_overflow(bytes, length, &bytes))
      raise(common::ErrorCode::RESOURCE_EXHAUSTED, "out of memory");
  }
  return bytes;
}

template <class Lengths>
std::string describe(DataType dtype, const Lengths& shape) {
  std::string text;
  for (int64_t length : shape)
    text += (text.empty() ? "" : ", ") + (length == kAny ? "*" : std::to_string(length));
  return phi::DataTypeToString(dtype) + " [" + text + "]";
}

std::string describe(const phi::Place& place) {
  if (place.GetType() == phi::AllocationType::CPU) return "cpu";
  return place.GetDeviceType() + ":" + std::to_string(place.GetDeviceId());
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

void translating_errors(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    raise(common::ErrorCode::INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    raise(common::ErrorCode::RESOURCE_EXHAUSTED, "out of memory");
  } catch (const std::runtime_error& error) {
    raise(common::ErrorCode::EXTERNAL, error.what());
  }
}

Tensor tensor_over(Buffer owner, DataType dtype, const Shape& shape, const phi::Place& place) {
  const auto holder =
      std::make_shared<BufferAllocation>(std::move(owner), bytes_of(dtype, shape), place);
  return Tensor(std::make_shared<phi::DenseTensor>(
      holder, phi::DenseTensorMeta(dtype, common::make_ddim(shape))));
}

Op::Op(const Tensor& first) : place_(first.place()) {
  if (first.is_cpu()) return;
  require(first.is_custom_device() && place_.GetDeviceType() == "rocm",
          "an input is neither on the CPU nor on a rocm device");
  translating_errors([&] { gpu_ = &use_gpu(place_.GetDeviceId()); });
  stream_ = first.stream();
}

void* Op::address(const Tensor& tensor) const {
  if (!tensor.numel()) return nullptr;
  if (gpu_ ? tensor.place() != place_ : !tensor.is_cpu()) {
    raise(common::ErrorCode::INVALID_ARGUMENT,
          "the inputs are on different devices: " + describe(place_) + " and " +
              describe(tensor.place()));
  }
  return const_cast<void*>(tensor.data());
}

void* Op::checked_address(const Tensor& tensor, const char* name, DataType dtype,
                          std::initializer_list<int64_t> shape) const {
  void* elements = address(tensor);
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
  return elements;
}

Tensor Op::empty(DataType dtype, const Shape& shape) const {
  const int64_t bytes = bytes_of(dtype, shape);
  if (gpu_ && dtype == DataType::FLOAT8_E4M3FN) {
    // Paddle's allocating kernel for plugins does not know the type.
    const Tensor plain = empty(DataType::UINT8, shape);
    const auto& dense = *static_cast<phi::DenseTensor*>(plain.impl().get());
    return Tensor(std::make_shared<phi::DenseTensor>(dense.Holder(),
                                                     phi::DenseTensorMeta(dtype, dense.dims())));
  }
  if (gpu_) return paddle::experimental::empty(shape, dtype, place_);
  Buffer buffer;
  translating_errors(
      [&] { buffer = (recording ? *recording->pool : shared_pool()).allocate(bytes); });
  return tensor_over(std::move(buffer), dtype, shape);
}

Tensor Op::zeros(DataType dtype, const Shape& shape) const {
  const int64_t bytes = bytes_of(dtype, shape);
  Tensor tensor;
  translating_errors([&] {
    tensor = gpu_ ? empty(dtype, shape) : tensor_over(allocate_zeros(bytes), dtype, shape);
    if (gpu_ && bytes) check(hip::api()->hipMemsetAsync(address(tensor), 0, bytes, stream_));
  });
  return tensor;
}

void Op::run(std::function<void(const Queue&)> call) const {
  Queue queue;
  // Paddle hands a freed block only to later work on the same stream.
  Tensors scratch;
  if (gpu_) {
    queue = {stream_, gpu_->wave, gpu_->compute_units, [&](size_t bytes) {
               return address(
                   scratch.emplace_back(empty(DataType::UINT8, {static_cast<int64_t>(bytes)})));
             }};
  }
  const bool records = recording && !gpu_;
  if (!records || !recording->defers) translating_errors([&] { call(queue); });
  if (records) recording->graphs.back().push_back(std::move(call));
}

}  // namespace fd
