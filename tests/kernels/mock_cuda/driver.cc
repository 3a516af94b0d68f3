// A stand-in for libcuda that enforces the rules of the real one. Its "machine code" is the path of a host build of
// the kernels (host.h).
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "xla/ffi/api/c_api.h"

enum { kSuccess = 0, kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201, kNotFound = 500, kFailed = 719 };

struct Function {
  bool (*run)(unsigned, unsigned, unsigned, void**);
  unsigned shared_bytes;
};

static char the_stream, the_context;
static thread_local int n_pushed;
static pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;

extern "C" {

int n_modules, n_launches, n_left_pushed;
XLA_FFI_Handler* real_handler;

int cuGetErrorName(int status, const char** name) {
  *name = status == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : status == kNotFound ? "CUDA_ERROR_NOT_FOUND" : nullptr;
  return *name ? kSuccess : kInvalidValue;
}

int cuStreamGetCtx(void* stream, void** context) {
  *context = &the_context;
  return stream == &the_stream ? kSuccess : kInvalidValue;
}

int cuCtxPushCurrent_v2(void* context) { return context == &the_context ? ++n_pushed, kSuccess : kInvalidContext; }

int cuCtxPopCurrent_v2(void**) { return n_pushed-- > 0 ? kSuccess : kInvalidContext; }

int cuModuleLoadData(void** module, const void* image) {
  if (!n_pushed) return kInvalidContext;
  ++n_modules;
  return (*module = dlopen(static_cast<const char*>(image), RTLD_NOW)) ? kSuccess : kInvalidImage;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  char symbol[100];
  snprintf(symbol, sizeof symbol, "run_%s", name);
  void* run = dlsym(module, symbol);
  if (!run) return kNotFound;
  *function = new Function{reinterpret_cast<decltype(Function::run)>(run), 48 * 1024};
  return kSuccess;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != 8 || value > 99 * 1024) return kInvalidValue;  // the least that a GPU since Ampere allows
  function->shared_bytes = value;
  return kSuccess;
}

int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                   void** extra) {
  if (!n_pushed) return kInvalidContext;
  if (!grid_x || grid_y * grid_z * block_y * block_z != 1 || block_x > 1024 || shared_bytes > function->shared_bytes ||
      stream != &the_stream || extra) {
    return kInvalidValue;
  }
  pthread_mutex_lock(&one_launch);
  ++n_launches;
  const bool sound = function->run(grid_x, block_x, shared_bytes, arguments);
  pthread_mutex_unlock(&one_launch);
  return sound ? kSuccess : kFailed;
}

// XLA's CPU runtime has no stream to give, so this lends one to the real handler.
XLA_FFI_Error* handler_with_stream(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* request) -> XLA_FFI_Error* {
    request->stream = &the_stream;
    return nullptr;
  };
  const XLA_FFI_Api* original = frame->api;
  frame->api = &api;
  XLA_FFI_Error* error = real_handler(frame);
  frame->api = original;
  n_left_pushed += n_pushed;
  return error;
}
}
