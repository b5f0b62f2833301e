// Graph capture and replay, behind paddle.device.cuda.graphs.CUDAGraph.
#include "device/hooks.h"

namespace fd::device {
namespace {

static_assert(C_StreamCaptureModeGlobal == hip::kCaptureGlobal &&
              C_StreamCaptureModeThreadLocal == hip::kCaptureThreadLocal &&
              C_StreamCaptureModeRelaxed == hip::kCaptureRelaxed);
static_assert(C_StreamCaptureStatusNone == hip::kNotCapturing &&
              C_StreamCaptureStatusActive == hip::kCapturing &&
              C_StreamCaptureStatusInvalidated == hip::kCaptureBroken);

C_Status begin_capture(C_Device device, C_Stream stream, C_StreamCaptureMode mode) {
  const OnDevice on(device->id);
  return FD_HIP(hipStreamBeginCapture, stream, mode);
}

C_Status end_capture(C_Device device, C_Stream stream, C_CudaGraph* graph) {
  const OnDevice on(device->id);
  hip::Graph captured = nullptr;
  FD_HIP(hipStreamEndCapture, stream, &captured);
  *graph = static_cast<C_CudaGraph>(captured);
  return C_SUCCESS;
}

// Paddle asks for the status alone.
C_Status capture_info(C_Device device, C_Stream stream, C_StreamCaptureStatus* status,
                      unsigned long long* id, C_CudaGraph*, C_CudaGraphNode*, void**, size_t*) {
  const OnDevice on(device->id);
  hip::CaptureStatus found = hip::kNotCapturing;
  FD_HIP(hipStreamGetCaptureInfo, stream, &found, id);
  *status = static_cast<C_StreamCaptureStatus>(found);
  return C_SUCCESS;
}

C_Status exchange_capture_mode(C_StreamCaptureMode* mode) {
  hip::CaptureMode exchanged = *mode;
  FD_HIP(hipThreadExchangeStreamCaptureMode, &exchanged);
  *mode = static_cast<C_StreamCaptureMode>(exchanged);
  return C_SUCCESS;
}

C_Status get_nodes(C_CudaGraph graph, C_CudaGraphNode* nodes, size_t* count) {
  return FD_HIP(hipGraphGetNodes, graph, reinterpret_cast<hip::GraphNode*>(nodes), count);
}

C_Status instantiate(C_GraphExec* exec, C_CudaGraph* graph, void** failed, char* log,
                     size_t log_bytes) {
  hip::GraphExec created = nullptr;
  FD_HIP(hipGraphInstantiate, &created, *graph, failed, log, log_bytes);
  *exec = static_cast<C_GraphExec>(created);
  return C_SUCCESS;
}

C_Status launch(C_Device device, C_GraphExec exec, C_Stream stream) {
  const OnDevice on(device->id);
  return FD_HIP(hipGraphLaunch, exec, stream);
}

C_Status destroy_graph(C_CudaGraph graph) { return FD_HIP_OR_WARN(hipGraphDestroy, graph); }

C_Status destroy_exec(C_GraphExec exec) { return FD_HIP_OR_WARN(hipGraphExecDestroy, exec); }

// Paddle refuses to capture without BLAS handles. Only a plugin's own kernels would use them.
char no_blas;

C_Status init_blas(C_Device, C_BLASHandle* handle, C_Stream) {
  *handle = reinterpret_cast<C_BLASHandle>(&no_blas);
  return C_SUCCESS;
}

C_Status init_blaslt(C_Device, C_BLASLtHandle* handle) {
  *handle = reinterpret_cast<C_BLASLtHandle>(&no_blas);
  return C_SUCCESS;
}

}  // namespace

void add_graph_hooks(C_DeviceInterface* hooks) {
  hooks->cuda_stream_begin_capture = begin_capture;
  hooks->cuda_stream_end_captrue = end_capture;
  hooks->cuda_stream_capture_info = capture_info;
  hooks->cuda_thread_exchange_stream_capthure_mode = exchange_capture_mode;
  hooks->cuda_graph_get_nodes = get_nodes;
  hooks->cuda_graph_instantiate = instantiate;
  hooks->cuda_graph_launch = launch;
  hooks->cuda_graph_destroy = destroy_graph;
  hooks->cuda_graph_exec_destroy = destroy_exec;
  hooks->init_blas_handle = init_blas;
  hooks->init_blaslt_handle = init_blaslt;
}

}  // namespace fd::device
