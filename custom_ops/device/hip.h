// The part of HIP that we use, declared here so that it builds without ROCm and loads without a
// soname. abi_check.cc holds every line of it against AMD's headers.
#pragma once

#include <cstddef>
#include <cstring>
#include <string>

#include "library.h"

namespace fd::hip {

using Error = int;
using CopyKind = int;
using CaptureMode = int;
using CaptureStatus = int;
using Stream = void*;
using Event = void*;
using Graph = void*;
using GraphExec = void*;
using GraphNode = void*;
using HostFunction = void (*)(void*);

struct IpcHandle {
  char bytes[64];
};

// X(type, our name, value, HIP's name)
#define FD_HIP_CONSTANTS(X)                                               \
  X(Error, kSuccess, 0, hipSuccess)                                       \
  X(Error, kInvalidValue, 1, hipErrorInvalidValue)                        \
  X(Error, kOutOfMemory, 2, hipErrorOutOfMemory)                          \
  X(Error, kDeinitialized, 4, hipErrorDeinitialized)                      \
  X(Error, kInvalidPitch, 12, hipErrorInvalidPitchValue)                  \
  X(Error, kNoDevice, 100, hipErrorNoDevice)                              \
  X(Error, kInvalidDevice, 101, hipErrorInvalidDevice)                    \
  X(Error, kInvalidContext, 201, hipErrorInvalidContext)                  \
  X(Error, kInvalidHandle, 400, hipErrorInvalidHandle)                    \
  X(Error, kIllegalState, 401, hipErrorIllegalState)                      \
  X(Error, kNotReady, 600, hipErrorNotReady)                              \
  X(Error, kLaunchFailure, 719, hipErrorLaunchFailure)                    \
  X(Error, kCaptureUnsupported, 900, hipErrorStreamCaptureUnsupported)    \
  X(Error, kCaptureInvalidated, 901, hipErrorStreamCaptureInvalidated)    \
  X(Error, kCaptureUnmatched, 903, hipErrorStreamCaptureUnmatched)        \
  X(Error, kCaptureUnjoined, 904, hipErrorStreamCaptureUnjoined)          \
  X(Error, kCaptureIsolation, 905, hipErrorStreamCaptureIsolation)        \
  X(Error, kCapturedEvent, 907, hipErrorCapturedEvent)                    \
  X(Error, kCaptureWrongThread, 908, hipErrorStreamCaptureWrongThread)    \
  X(CopyKind, kHostToDevice, 1, hipMemcpyHostToDevice)                    \
  X(CopyKind, kDeviceToHost, 2, hipMemcpyDeviceToHost)                    \
  X(CopyKind, kDeviceToDevice, 3, hipMemcpyDeviceToDevice)                \
  X(CaptureMode, kCaptureGlobal, 0, hipStreamCaptureModeGlobal)           \
  X(CaptureMode, kCaptureThreadLocal, 1, hipStreamCaptureModeThreadLocal) \
  X(CaptureMode, kCaptureRelaxed, 2, hipStreamCaptureModeRelaxed)         \
  X(CaptureStatus, kNotCapturing, 0, hipStreamCaptureStatusNone)          \
  X(CaptureStatus, kCapturing, 1, hipStreamCaptureStatusActive)           \
  X(CaptureStatus, kCaptureBroken, 2, hipStreamCaptureStatusInvalidated)  \
  X(unsigned, kStreamNonBlocking, 1, hipStreamNonBlocking)                \
  X(unsigned, kEventDisableTiming, 2, hipEventDisableTiming)              \
  X(unsigned, kMallocFineGrained, 1, hipDeviceMallocFinegrained)          \
  X(unsigned, kMallocUncached, 3, hipDeviceMallocUncached)                \
  X(unsigned, kIpcLazyPeerAccess, 1, hipIpcMemLazyEnablePeerAccess)       \
  X(unsigned, kHostMallocPortable, 1, hipHostMallocPortable)

#define FD_HIP_DEFINE(type, name, value, theirs) inline constexpr type name = value;
FD_HIP_CONSTANTS(FD_HIP_DEFINE)
#undef FD_HIP_DEFINE

// hipDeviceProp_tR0600, whose layout is frozen, with only the fields that we read named.
struct alignas(8) Properties {
  char name[256];
  char unread0[52];
  int warpSize;
  char unread1[76];
  int multiProcessorCount;
  char unread2[768];
  char gcnArchName[256];
  char unread3[56];
};

// X(result, name, parameters)
// clang-format off
#define FD_HIP_FUNCTIONS(X)                                                                     \
  X(const char*, hipGetErrorString, (Error))                                                    \
  X(Error, hipGetLastError, ())                                                                 \
  X(Error, hipGetDeviceCount, (int*))                                                           \
  X(Error, hipSetDevice, (int))                                                                 \
  X(Error, hipGetDevice, (int*))                                                                \
  X(Error, hipGetDevicePropertiesR0600, (Properties*, int device))                              \
  X(Error, hipDeviceSynchronize, ())                                                            \
  X(Error, hipMemGetInfo, (size_t* free, size_t* total))                                        \
  X(Error, hipMalloc, (void**, size_t))                                                         \
  X(Error, hipFree, (void*))                                                                    \
  X(Error, hipExtMallocWithFlags, (void**, size_t, unsigned flags))                             \
  X(Error, hipIpcGetMemHandle, (IpcHandle*, void* base))                                        \
  X(Error, hipIpcOpenMemHandle, (void**, IpcHandle, unsigned flags))                            \
  X(Error, hipIpcCloseMemHandle, (void*))                                                       \
  X(Error, hipHostMalloc, (void**, size_t, unsigned flags))                                     \
  X(Error, hipHostFree, (void*))                                                                \
  X(Error, hipMemcpyAsync, (void* to, const void* from, size_t, CopyKind, Stream))              \
  X(Error, hipMemcpy2DAsync, (void* to, size_t to_pitch, const void* from, size_t from_pitch,   \
                              size_t width, size_t height, CopyKind, Stream))                   \
  X(Error, hipMemcpyPeerAsync, (void* to, int to_device, const void* from, int from_device,     \
                                size_t, Stream))                                                \
  X(Error, hipMemsetAsync, (void*, int value, size_t, Stream))                                  \
  X(Error, hipStreamCreateWithFlags, (Stream*, unsigned flags))                                 \
  X(Error, hipStreamDestroy, (Stream))                                                          \
  X(Error, hipStreamQuery, (Stream))                                                            \
  X(Error, hipStreamSynchronize, (Stream))                                                      \
  X(Error, hipStreamWaitEvent, (Stream, Event, unsigned flags))                                 \
  X(Error, hipLaunchHostFunc, (Stream, HostFunction, void*))                                    \
  X(Error, hipEventCreateWithFlags, (Event*, unsigned flags))                                   \
  X(Error, hipEventDestroy, (Event))                                                            \
  X(Error, hipEventRecord, (Event, Stream))                                                     \
  X(Error, hipEventQuery, (Event))                                                              \
  X(Error, hipEventSynchronize, (Event))                                                        \
  X(Error, hipStreamBeginCapture, (Stream, CaptureMode))                                        \
  X(Error, hipStreamEndCapture, (Stream, Graph*))                                               \
  X(Error, hipStreamGetCaptureInfo, (Stream, CaptureStatus*, unsigned long long* id))           \
  X(Error, hipThreadExchangeStreamCaptureMode, (CaptureMode*))                                  \
  X(Error, hipGraphGetNodes, (Graph, GraphNode*, size_t* count))                                \
  X(Error, hipGraphInstantiate, (GraphExec*, Graph, GraphNode* failed, char* log, size_t))      \
  X(Error, hipGraphLaunch, (GraphExec, Stream))                                                 \
  X(Error, hipGraphDestroy, (Graph))                                                            \
  X(Error, hipGraphExecDestroy, (GraphExec))
// clang-format on

struct Api {
#define FD_HIP_MEMBER(result, name, parameters) result(*name) parameters;
  FD_HIP_FUNCTIONS(FD_HIP_MEMBER)
#undef FD_HIP_MEMBER
};

struct Runtime {
  // Global, because the kernel library is linked against no runtime and finds this one's symbols.
  RocmLibrary library{{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"},
                      RTLD_NOW | RTLD_GLOBAL};
  Api api{};

  Runtime() {
#define FD_HIP_FIND(result, name, parameters) library.find(#name, &api.name);
    FD_HIP_FUNCTIONS(FD_HIP_FIND)
#undef FD_HIP_FIND
  }

  // Never destroyed: Paddle frees memory from its static destructors.
  static const Runtime& get() {
    static const Runtime* runtime = new Runtime;
    return *runtime;
  }
};

// Null where there is no runtime.
inline const Api* api() {
  const Runtime& runtime = Runtime::get();
  return runtime.library.error().empty() ? &runtime.api : nullptr;
}

// Why api() is null; empty if it is not.
inline const char* load_error() { return Runtime::get().library.error().c_str(); }

struct Description {
  std::string name;
  std::string arch;  // "gfx942", without features such as ":xnack-"
  int wave = 0;
  int compute_units = 0;
};

inline Error describe(int device, Description* description) {
  if (!api()) return kNoDevice;
  Properties found{};
  const Error error = api()->hipGetDevicePropertiesR0600(&found, device);
  if (error != kSuccess) return error;
  *description = {found.name, std::string(found.gcnArchName, std::strcspn(found.gcnArchName, ":")),
                  found.warpSize, found.multiProcessorCount};
  return kSuccess;
}

}  // namespace fd::hip
