// The XLA custom call that launches a CUDA kernel on XLA's stream. The driver is opened at first use, so this builds
// and loads without CUDA. Caller: jaxboost/kernels/cuda/launcher.py.
//
// Loading code may wait for all that its GPU is running, which may be a collective that waits for another GPU. So code
// is loaded in XLA's initialise stage, before a program launches anything, and under a lock that no other GPU shares.
// The execute stage then only launches, which a CUDA graph can record.
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <tuple>
#include <vector>

#include "custom_call.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

using Handle = void*;  // a CUstream, CUcontext, CUmodule or CUfunction

constexpr int kMaxDynamicSharedBytes = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kUnaskedSharedBytes = 48 * 1024;

// A function of the driver, which throws if it fails.
template <class... Parameters>
class DriverCall {
 public:
  DriverCall(void* library, const char* name)
      : library_(library), name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name))) {
    if (!function_) throw std::runtime_error(std::string("the driver has no ") + name);
  }

  int Status(Parameters... arguments) const { return function_(arguments...); }

  void operator()(Parameters... arguments) const {
    const int status = Status(arguments...);
    if (!status) return;
    const char* text = nullptr;
    DriverCall<int, const char**>(library_, "cuGetErrorName").Status(status, &text);
    throw std::runtime_error(std::string(name_) + " returned " + (text ? text : std::to_string(status)));
  }

 private:
  void* library_;
  const char* name_;
  int (*function_)(Parameters...);
};

struct Driver {
  void* library;
  DriverCall<Handle, Handle*> context_of{library, "cuStreamGetCtx"};
  DriverCall<Handle> push{library, "cuCtxPushCurrent_v2"};
  DriverCall<Handle*> pop{library, "cuCtxPopCurrent_v2"};
  DriverCall<Handle*, const void*> load{library, "cuModuleLoadData"};
  DriverCall<Handle*, Handle, const char*> find{library, "cuModuleGetFunction"};
  DriverCall<Handle, int, int> set_attribute{library, "cuFuncSetAttribute"};
  DriverCall<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**> launch{
      library, "cuLaunchKernel"};
};

struct Image {
  std::string code, driver_name;
};

// Values are only ever added, and stay where they are. The lock is held for nothing but the look-up.
template <class Key, class Value>
class Registry {
 public:
  template <class Like>
  Value* Find(const Like& key) {
    const std::shared_lock lock(mutex_);
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }

  // The key's value, which is made of `arguments` if it has none.
  template <class... Arguments>
  Value& Add(const Key& key, Arguments&&... arguments) {
    const std::unique_lock lock(mutex_);
    return values_.try_emplace(key, std::forward<Arguments>(arguments)...).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, Value, std::less<>> values_;
};

// What one GPU has loaded.
struct Loaded {
  std::mutex mutex;
  std::map<const Image*, Handle> modules;
  std::map<Handle, int> shared_bytes;  // that each function has asked for
};

Registry<std::string, Image> images;
Registry<std::string, Driver> drivers;
Registry<Handle, Loaded> contexts;
Registry<std::tuple<Handle, const Image*, std::string, int>, Handle> ready;  // by context, kernel and shared bytes

const Driver& DriverOf(const Image& image) {
  if (const Driver* driver = drivers.Find(image.driver_name)) return *driver;
  void* library = dlopen(image.driver_name.c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  return drivers.Add(image.driver_name, Driver{library});
}

// Makes a stream's context the thread's own for as long as it lives.
class OnStream {
 public:
  OnStream(const Image& image, Handle stream) : image_(image), driver_(DriverOf(image)), stream_(stream) {
    driver_.context_of(stream, &context_);
    driver_.push(context_);
  }

  ~OnStream() { driver_.pop.Status(&context_); }

  // The kernel, which is loaded if this is its first use.
  Handle Function(std::string_view kernel, int shared_bytes) const {
    if (const Handle* function = ready.Find(std::tuple(context_, &image_, kernel, shared_bytes))) return *function;
    const std::string name(kernel);
    Loaded& loaded = contexts.Add(context_);
    const std::lock_guard lock(loaded.mutex);
    Handle module = loaded.modules[&image_], function;
    if (!module) driver_.load(&module, image_.code.data());
    loaded.modules[&image_] = module;
    driver_.find(&function, module, name.c_str());
    if (shared_bytes > std::max(loaded.shared_bytes[function], kUnaskedSharedBytes)) {
      driver_.set_attribute(function, kMaxDynamicSharedBytes, shared_bytes);
      loaded.shared_bytes[function] = shared_bytes;
    }
    return ready.Add({context_, &image_, name, shared_bytes}, function);
  }

  void Launch(Handle function, int blocks, int threads, int shared_bytes, void** arguments) const {
    driver_.launch(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream_, arguments, nullptr);
  }

 private:
  const Image& image_;
  const Driver& driver_;
  Handle stream_, context_ = nullptr;
};

// The kernel gets the first `n_read` operands, every result, and `integers`. Other operands share results' memory.
template <ffi::ExecutionStage Stage>
ffi::Error Run(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view image_name,
               std::string_view kernel, int32_t blocks, int32_t threads, int32_t shared_bytes, int32_t n_read,
               ffi::Span<const int32_t> integers) try {
  const Image* image = images.Find(image_name);
  if (!image) throw std::runtime_error("its code was compiled in another process");
  const OnStream gpu(*image, stream);
  const Handle function = gpu.Function(kernel, shared_bytes);
  if (Stage == ffi::ExecutionStage::kInitialize) return ffi::Error::Success();

  std::vector<void*> arrays, arguments;
  for (int i = 0; i < n_read; ++i) arrays.push_back(Checked(operands.get<ffi::AnyBuffer>(i)).untyped_data());
  for (size_t i = 0; i < results.size(); ++i) arrays.push_back(Checked(results.get<ffi::AnyBuffer>(i))->untyped_data());
  for (void*& array : arrays) arguments.push_back(&array);
  for (const int32_t& integer : integers) arguments.push_back(const_cast<int32_t*>(&integer));
  gpu.Launch(function, blocks, threads, shared_bytes, arguments.data());
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return OutOfMemory();
} catch (const std::exception& error) {
  return ffi::Error::Internal("jaxboost could not launch its CUDA kernel " + std::string(kernel) + ": " + error.what() +
                              ". Use kernels=\"xla\".");
}

template <ffi::ExecutionStage Stage>
XLA_FFI_Error* Serve(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind<Stage>()
                                   .template Ctx<ffi::PlatformStream<void*>>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .template Attr<std::string_view>("image")
                                   .template Attr<std::string_view>("kernel")
                                   .template Attr<int32_t>("blocks")
                                   .template Attr<int32_t>("threads")
                                   .template Attr<int32_t>("shared_bytes")
                                   .template Attr<int32_t>("n_read")
                                   .template Attr<ffi::Span<const int32_t>>("integers")
                                   .To(Run<Stage>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

}  // namespace

JB_EXPORT Status jaxboost_cuda_add_image(const char* name, const char* code, int64_t size, const char* driver_name) {
  return StatusOf([&] { images.Add(name, Image{std::string(code, size), driver_name}); });
}

JB_EXPORT XLA_FFI_Error* jaxboost_cuda_initialize(XLA_FFI_CallFrame* frame) {
  return Serve<ffi::ExecutionStage::kInitialize>(frame);
}

JB_EXPORT XLA_FFI_Error* jaxboost_cuda_execute(XLA_FFI_CallFrame* frame) {
  return Serve<ffi::ExecutionStage::kExecute>(frame);
}

}  // namespace jaxboost
