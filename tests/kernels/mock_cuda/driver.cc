// A stand-in for libcuda with two GPUs, which enforces the rules of the real one and of recording a CUDA graph. Its
// "machine code" is the path of a host build of the kernels (host.cc).
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "entry.h"
#include "xla/ffi/api/c_api.h"

enum {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNotFound = 500,
  kIllegalAddress = 700,
  kFailed = 719,
  kNotWhileCapturing = 900,
};

struct Gpu {
  char stream, context;
};

struct Module {
  const Gpu* gpu;
  const Entry* entries;
  char recording[1000];
};

struct Function {
  const Module* module;
  const Entry* entry;
  unsigned shared_bytes;
};

static Gpu gpus[2];
static thread_local Gpu *calling, *current;  // the GPU that XLA is calling for, and the one whose context is pushed
static thread_local const XLA_FFI_CallFrame* frame_in_use;
static pthread_mutex_t one_launch = PTHREAD_MUTEX_INITIALIZER;

extern "C" {
int n_modules, n_launches, n_left_pushed;
int is_recording;
int first_gpu_waits;  // makes the first GPU's next load wait until the second has loaded too, as a collective may
int traits;           // that the execute stage declares
XLA_FFI_Handler *initialize_handler, *execute_handler;
}

// XLA's CPU runtime has no stream to give, and no initialise stage, so this lends both to the real handlers.
static XLA_FFI_Error* CallStage(XLA_FFI_CallFrame frame, XLA_FFI_ExecutionStage stage, Gpu* gpu) {
  XLA_FFI_Api api = *frame.api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* request) -> XLA_FFI_Error* {
    request->stream = &calling->stream;
    return nullptr;
  };
  frame.api = &api, frame.stage = stage, frame_in_use = &frame, calling = gpu;
  XLA_FFI_Error* error = (stage == XLA_FFI_ExecutionStage_EXECUTE ? execute_handler : initialize_handler)(&frame);
  if (current) ++n_left_pushed;
  return error;
}

static bool SecondGpuLoads() {
  const auto load = [](void* frame) -> void* {
    return CallStage(*static_cast<XLA_FFI_CallFrame*>(frame), XLA_FFI_ExecutionStage_INITIALIZE, &gpus[1]);
  };
  pthread_t thread;
  pthread_create(&thread, nullptr, load, const_cast<XLA_FFI_CallFrame*>(frame_in_use));
  void* error;
  const timespec deadline = {time(nullptr) + 60, 0};
  return pthread_timedjoin_np(thread, &error, &deadline) == 0 && !error;
}

static uint64_t BytesOf(const XLA_FFI_Buffer& buffer) {
  const auto is = [&](XLA_FFI_DataType a, XLA_FFI_DataType b) { return buffer.dtype == a || buffer.dtype == b; };
  uint64_t bytes = 4;
  if (is(XLA_FFI_DataType_PRED, XLA_FFI_DataType_U8)) bytes = 1;
  if (is(XLA_FFI_DataType_S16, XLA_FFI_DataType_U16)) bytes = 2;
  if (is(XLA_FFI_DataType_S64, XLA_FFI_DataType_F64)) bytes = 8;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

static const XLA_FFI_Buffer* Find(void* const* buffers, int64_t count, const void* data) {
  for (int64_t i = 0; i < count; ++i) {
    if (static_cast<XLA_FFI_Buffer*>(buffers[i])->data == data) return static_cast<XLA_FFI_Buffer*>(buffers[i]);
  }
  return nullptr;
}

// The operand or result of the present call that a kernel's argument points at.
static const XLA_FFI_Buffer* BufferOf(void* argument) {
  const XLA_FFI_CallFrame& frame = *frame_in_use;
  const XLA_FFI_Buffer* operand = Find(frame.args.args, frame.args.size, *static_cast<void**>(argument));
  return operand ? operand : Find(frame.rets.rets, frame.rets.size, *static_cast<void**>(argument));
}

static void Record(const Function& function, const Recorded& launch, void** arguments) {
  const Entry& entry = *function.entry;
  FILE* file = fopen(function.module->recording, "ab");
  fwrite(&launch, sizeof launch, 1, file);
  for (int i = 0; i < entry.n_integers; ++i) fwrite(arguments[entry.n_arrays + i], sizeof(int), 1, file);
  for (int i = 0; i < entry.n_arrays; ++i) {
    const uint64_t size = BytesOf(*BufferOf(arguments[i]));
    fwrite(&size, sizeof size, 1, file);
    fwrite(BufferOf(arguments[i])->data, 1, size, file);
  }
  fclose(file);
}

static int MayLoad() {
  if (!current) return kInvalidContext;
  return frame_in_use->stage == XLA_FFI_ExecutionStage_EXECUTE ? kNotWhileCapturing : kSuccess;
}

extern "C" {

int cuGetErrorName(int status, const char** name) {
  *name = status == kInvalidValue ? "CUDA_ERROR_INVALID_VALUE" : status == kNotFound ? "CUDA_ERROR_NOT_FOUND" : nullptr;
  return *name ? kSuccess : kInvalidValue;
}

int cuStreamGetCtx(void* stream, void** context) {
  *context = &calling->context;
  return stream == &calling->stream ? kSuccess : kInvalidValue;
}

int cuCtxPushCurrent_v2(void* context) {
  if (current || context != &calling->context) return kInvalidContext;
  current = calling;
  return kSuccess;
}

int cuCtxPopCurrent_v2(void**) {
  if (!current) return kInvalidContext;
  current = nullptr;
  return kSuccess;
}

int cuModuleLoadData(Module** module, const char* image) {
  if (const int refusal = MayLoad()) return refusal;
  if (current == &gpus[0] && first_gpu_waits && (first_gpu_waits = 0, !SecondGpuLoads())) return kFailed;
  void* library = dlopen(image, RTLD_NOW);
  if (!library) return kInvalidImage;
  *module = new Module{current, static_cast<const Entry*>(dlsym(library, "entries")), {}};
  snprintf((*module)->recording, sizeof (*module)->recording, "%s.launches", image);
  ++n_modules;
  return kSuccess;
}

int cuModuleGetFunction(Function** function, const Module* module, const char* name) {
  if (const int refusal = MayLoad()) return refusal;
  for (const Entry* entry = module->entries; entry->name; ++entry) {
    if (!strcmp(entry->name, name)) return *function = new Function{module, entry, 48 * 1024}, kSuccess;
  }
  return kNotFound;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (const int refusal = MayLoad()) return refusal;
  if (attribute != 8 || value > 99 * 1024) return kInvalidValue;  // the least that a GPU since Ampere allows
  function->shared_bytes = value;
  return kSuccess;
}

int cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                   void** extra) {
  if (current != function->module->gpu) return kInvalidContext;
  if (!grid_x || grid_y * grid_z * block_y * block_z != 1 || block_x > 1024 || shared_bytes > function->shared_bytes ||
      stream != &current->stream || extra || frame_in_use->stage != XLA_FFI_ExecutionStage_EXECUTE) {
    return kInvalidValue;
  }
  for (int i = 0; i < function->entry->n_arrays; ++i) {
    if (!BufferOf(arguments[i])) return kIllegalAddress;
  }
  pthread_mutex_lock(&one_launch);
  ++n_launches;
  const unsigned entry = function->entry - function->module->entries;
  if (is_recording) Record(*function, {entry, grid_x, block_x, shared_bytes}, arguments);
  const bool sound = function->entry->run(grid_x, block_x, shared_bytes, arguments);
  pthread_mutex_unlock(&one_launch);
  return sound ? kSuccess : kFailed;
}

// What XLA calls in the launcher's place.
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Error* error = execute_handler(frame);
    traits = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->traits;
    return error;
  }
  for (int64_t i = 0; i < frame->rets.size; ++i) {  // a result that is not an operand starts out as anything
    const XLA_FFI_Buffer& result = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]);
    if (!Find(frame->args.args, frame->args.size, result.data)) memset(result.data, 0x5a, BytesOf(result));
  }
  XLA_FFI_Error* error = CallStage(*frame, XLA_FFI_ExecutionStage_INITIALIZE, &gpus[0]);
  return error ? error : CallStage(*frame, XLA_FFI_ExecutionStage_EXECUTE, &gpus[0]);
}
}
