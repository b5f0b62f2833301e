// What every op needs: checked access to its inputs, new tensors, and a way to launch a kernel.
#pragma once

#include <initializer_list>
#include <vector>

#include "cpu/kernels.h"
#include "graph.h"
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
inline constexpr DataType kDataType<float> = DataType::FLOAT32;
template <>
inline constexpr DataType kDataType<int32_t> = DataType::INT32;
template <>
inline constexpr DataType kDataType<int64_t> = DataType::INT64;

// Raises ValueError in Python unless the condition holds.
void require(bool condition, const char* message);

// The length of an axis, counted from the end if negative.
int64_t size(const Tensor& tensor, int axis);

void* address(const Tensor& tensor);
void* checked_address(const Tensor& tensor, const char* name, DataType dtype,
                      std::initializer_list<int64_t> shape);

// An input's elements, after checking its device, dtype and shape.
template <class T>
T* data(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
  return static_cast<T*>(checked_address(tensor, name, kDataType<T>, shape));
}

template <class T>
T* data(const OptionalTensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
  return tensor ? data<T>(*tensor, name, shape) : nullptr;
}

// An uninitialised tensor for an op's result.
Tensor new_output(DataType dtype, const Shape& shape);

// A long-lived tensor of zeros that takes memory only as it is written.
Tensor new_zeros(DataType dtype, const Shape& shape);

template <class T>
struct Output {
  explicit Output(const Shape& shape)
      : tensor(new_output(kDataType<T>, shape)), data(static_cast<T*>(address(tensor))) {}
  Tensor tensor;
  T* data;
};

// Runs the call, and adds it to the graph being recorded.
void run(std::function<void()> call);

template <class Args>
void launch(void (*Kernels::*kernel)(const Args&), const Args& args) {
  run([function = kernels().*kernel, args] { function(args); });
}

}  // namespace fd
