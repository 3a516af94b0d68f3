// The XLA custom call that launches a CUDA kernel on XLA's stream. The driver is opened at the first launch, so this
// builds and loads without CUDA. Caller: jaxboost/kernels/cuda.py.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "custom_call.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

using Handle = void*;  // a CUstream, CUcontext, CUmodule or CUfunction

constexpr int kMaxDynamicSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kUnaskedSharedBytes = 48 * 1024;

struct Function {
  Handle handle = nullptr;
  int shared_bytes = kUnaskedSharedBytes;
};

struct Module {
  Handle handle = nullptr;
  std::map<std::string, Function> functions;
};

struct Image {
  std::string code, driver_name;
  std::map<Handle, Module> modules;  // by context: one for each GPU
};

std::mutex mutex;
std::map<std::string, Image, std::less<>> images;
std::map<std::string, void*> drivers;

// Calls the driver by symbol. After the first failure it calls nothing more.
struct Driver {
  void* library;
  std::string failure = {};

  template <class... Arguments>
  void operator()(const char* name, Arguments... arguments) {
    if (!failure.empty()) return;
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
    if (!function) {
      failure = std::string("the driver has no ") + name;
    } else if (const int status = function(arguments...)) {
      const char* text = nullptr;
      if (auto describe = reinterpret_cast<int (*)(int, const char**)>(dlsym(library, "cuGetErrorName"))) {
        describe(status, &text);
      }
      failure = std::string(name) + " returned " + (text ? text : std::to_string(status));
    }
  }
};

Handle FindFunction(Driver& driver, Image& image, Handle context, const std::string& name, int shared_bytes) {
  const std::lock_guard lock(mutex);
  Module& module = image.modules[context];
  Function& function = module.functions[name];
  if (!module.handle) driver("cuModuleLoadData", &module.handle, image.code.data());
  if (!function.handle) driver("cuModuleGetFunction", &function.handle, module.handle, name.c_str());
  if (shared_bytes > function.shared_bytes) {
    driver("cuFuncSetAttribute", function.handle, kMaxDynamicSharedBytes, shared_bytes);
    if (driver.failure.empty()) function.shared_bytes = shared_bytes;
  }
  return function.handle;
}

}  // namespace

JB_EXPORT Status jaxboost_cuda_add_image(const char* name, const char* code, int64_t size, const char* driver_name) {
  const std::lock_guard lock(mutex);
  return StatusOf([&] { images.try_emplace(name, Image{std::string(code, size), driver_name, {}}); });
}

// The kernel gets the first `n_read` operands, every result, and `integers`. Other operands share results' memory.
static ffi::Error Launch(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                         std::string_view image_name, std::string_view kernel, int32_t blocks, int32_t threads,
                         int32_t shared_bytes, int32_t n_read, ffi::Span<const int32_t> integers) try {
  auto failed = [&](const std::string& why) {
    return ffi::Error::Internal("jaxboost could not launch its CUDA kernel " + std::string(kernel) + ": " + why +
                                ". Use kernels=\"xla\".");
  };
  if (n_read < 0 || static_cast<size_t>(n_read) > operands.size()) return failed("it has too few operands");
  std::vector<void*> arrays, arguments;
  for (int i = 0; i < n_read; ++i) arrays.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i) arrays.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  for (void*& array : arrays) arguments.push_back(&array);
  for (const int32_t& integer : integers) arguments.push_back(const_cast<int32_t*>(&integer));

  std::unique_lock lock(mutex);
  const auto found = images.find(image_name);
  if (found == images.end()) return failed("its code was compiled in another process");
  Image& image = found->second;
  void*& library = drivers[image.driver_name];
  if (!library && !(library = dlopen(image.driver_name.c_str(), RTLD_NOW))) return failed(dlerror());
  Driver driver{library};
  lock.unlock();

  Handle context = nullptr;
  driver("cuStreamGetCtx", stream, &context);
  driver("cuCtxPushCurrent_v2", context);
  if (!driver.failure.empty()) return failed(driver.failure);
  const Handle function = FindFunction(driver, image, context, std::string(kernel), shared_bytes);
  driver("cuLaunchKernel", function, unsigned(blocks), 1u, 1u, unsigned(threads), 1u, 1u, unsigned(shared_bytes),
         stream, arguments.data(), static_cast<void**>(nullptr));
  Driver{driver.library}("cuCtxPopCurrent_v2", &context);
  return driver.failure.empty() ? ffi::Error::Success() : failed(driver.failure);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace jaxboost

JB_EXPORT XLA_FFI_Error* jaxboost_cuda_launch(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_cuda_launch, jaxboost::Launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("image")
                                  .Attr<std::string_view>("kernel")
                                  .Attr<int32_t>("blocks")
                                  .Attr<int32_t>("threads")
                                  .Attr<int32_t>("shared_bytes")
                                  .Attr<int32_t>("n_read")
                                  .Attr<ffi::Span<const int32_t>>("integers"));
