// What every op needs: checked access to its inputs, new tensors, and a way to launch a kernel.
#pragma once

#include <initializer_list>
#include <vector>

#include "cpu/kernels.h"
#include "gpu.h"
#include "paddle/phi/api/ext/op_meta_info.h"

namespace fd {

using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;
using phi::DataType;

constexpr int64_t kAny = -1;  // in an expected shape

template <class T>
constexpr DataType kDataType = DataType::UNDEFINED;
template <>
inline constexpr DataType kDataType<Bf16> = DataType::BFLOAT16;
template <>
inline constexpr DataType kDataType<bool> = DataType::BOOL;
template <>
inline constexpr DataType kDataType<uint8_t> = DataType::UINT8;
template <>
inline constexpr DataType kDataType<float> = DataType::FLOAT32;
template <>
inline constexpr DataType kDataType<int32_t> = DataType::INT32;
template <>
inline constexpr DataType kDataType<int64_t> = DataType::INT64;

// Raises ValueError in Python unless the condition holds.
void require(bool condition, const char* message);

// The length of an axis, counted from the end if negative.
int64_t size(const Tensor& tensor, int axis);

// Makes the call, and raises what it throws as the matching Python exception.
void translating_errors(const std::function<void()>& call);

// A tensor over memory that lives as long as `owner`.
Tensor tensor_over(std::shared_ptr<void> owner, DataType dtype, const Shape& shape,
                   const phi::Place& place = phi::CPUPlace());

template <class T>
struct Output {
  Tensor tensor;
  T* data;
};

// One call of an op, on the device of its first input. An op that only allocates takes any tensor
// on that device as `like`.
class Op {
 public:
  explicit Op(const Tensor& first);

  // Null on the CPU.
  const Gpu* gpu() const { return gpu_; }
  void* stream() const { return stream_; }

  // An input's elements, after checking its device.
  void* address(const Tensor& tensor) const;

  // The same, after checking its dtype and shape too.
  template <class T>
  T* data(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape) const {
    return static_cast<T*>(checked_address(tensor, name, kDataType<T>, shape));
  }

  template <class T>
  T* data(const OptionalTensor& tensor, const char* name,
          std::initializer_list<int64_t> shape) const {
    return tensor ? data<T>(*tensor, name, shape) : nullptr;
  }

  // An uninitialised tensor for a result.
  Tensor empty(DataType dtype, const Shape& shape) const;

  template <class T>
  Output<T> output(const Shape& shape) const {
    Tensor tensor = empty(kDataType<T>, shape);
    return {tensor, static_cast<T*>(address(tensor))};
  }

  // A long-lived tensor. On the CPU it takes memory only as it is written.
  Tensor zeros(DataType dtype, const Shape& shape) const;

  template <class Args>
  void launch(Kernel<Args> Kernels::* kernel, const Args& args) const {
    run([function = (gpu_ ? gpu_->kernels : &kernels())->*kernel, args](const Queue& queue) {
      function(args, queue);
    });
  }

 private:
  void* checked_address(const Tensor& tensor, const char* name, DataType dtype,
                        std::initializer_list<int64_t> shape) const;
  void run(std::function<void(const Queue&)> call) const;

  phi::Place place_;
  const Gpu* gpu_ = nullptr;
  void* stream_ = nullptr;
};

}  // namespace fd
