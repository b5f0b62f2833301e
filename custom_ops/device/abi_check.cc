// Holds hip.h against AMD's headers. It is only ever compiled with -fsyntax-only.
#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <type_traits>

#include "device/hip.h"

namespace fd::hip {
namespace {

// How hip.h spells one of HIP's types: an enumeration is an int and a handle is a void*.
template <class T, class = void>
struct Spelling {
  using type = T;
};

template <class T>
using Ours = typename Spelling<T>::type;

template <class T>
struct Spelling<T, std::enable_if_t<std::is_enum_v<T>>> {
  static_assert(sizeof(T) == sizeof(int));
  using type = int;
};

template <class T>
struct Spelling<T*> {
  using type = Ours<T>*;
};

template <class Result, class... Parameters>
struct Spelling<Result(Parameters...)> {
  using type = Ours<Result>(Ours<Parameters>...);
};

#define FD_SPELL(theirs, ours) \
  template <>                  \
  struct Spelling<theirs> {    \
    using type = ours;         \
  }
FD_SPELL(hipStream_t, Stream);
FD_SPELL(hipEvent_t, Event);
FD_SPELL(hipGraph_t, Graph);
FD_SPELL(hipGraphExec_t, GraphExec);
FD_SPELL(hipGraphNode_t, GraphNode);
FD_SPELL(hipIpcMemHandle_t, IpcHandle);
FD_SPELL(hipDeviceProp_tR0600, Properties);

// Some of HIP's functions have template overloads for C++; deduction from a set that holds one
// fails, so such a name is matched by conversion to our own signature instead.
template <class Signature, class Result, class... Parameters>
constexpr bool agrees(Result (*)(Parameters...), int) {
  return std::is_same_v<Signature, Ours<Result(Parameters...)>>;
}

template <class Signature>
struct ReturningHipError;

template <class Result, class... Parameters>
struct ReturningHipError<Result(Parameters...)> {
  using type = hipError_t (*)(Parameters...);
};

template <class Signature>
constexpr bool agrees(typename ReturningHipError<Signature>::type, long) {
  return std::is_same_v<Signature,
                        Ours<std::remove_pointer_t<typename ReturningHipError<Signature>::type>>>;
}

#define FD_CHECK_FUNCTION(result, name, parameters) \
  static_assert(agrees<result parameters>(&::name, 0), #name " has another signature");
FD_HIP_FUNCTIONS(FD_CHECK_FUNCTION)

#define FD_CHECK_CONSTANT(type, name, value, theirs) \
  static_assert(name == static_cast<type>(theirs), #theirs " has another value");
FD_HIP_CONSTANTS(FD_CHECK_CONSTANT)

static_assert(sizeof(IpcHandle) == sizeof(hipIpcMemHandle_t));
static_assert(alignof(IpcHandle) == alignof(hipIpcMemHandle_t));

static_assert(sizeof(Properties) == sizeof(hipDeviceProp_tR0600));
static_assert(alignof(Properties) == alignof(hipDeviceProp_tR0600));

#define FD_CHECK_FIELD(field)                                                          \
  static_assert(offsetof(Properties, field) == offsetof(hipDeviceProp_tR0600, field)); \
  static_assert(std::is_same_v<decltype(Properties::field), decltype(hipDeviceProp_tR0600::field)>)
FD_CHECK_FIELD(name);
FD_CHECK_FIELD(warpSize);
FD_CHECK_FIELD(multiProcessorCount);
FD_CHECK_FIELD(gcnArchName);

}  // namespace
}  // namespace fd::hip
