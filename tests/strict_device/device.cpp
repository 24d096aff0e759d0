// A second device in host memory, with CUDA's rules and the CPU's kernels.
//
// Every operator that is not registered below reaches `fallback`, which checks its arguments as
// CUDA would, counts it, and runs the CPU's kernel on aliases of its tensors. PyTorch gives the
// device an autograd thread of its own, as it does a GPU.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <mutex>
#include <set>

namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Stream;
using std::optional;
using Names = std::set<std::string>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Counts

std::atomic<long> launches = 0;
std::atomic<void (*)(const char*)> on_wait = nullptr;
thread_local int kernel_depth = 0;  // What a kernel does within itself is not counted.

void count_launch() {
  launches += kernel_depth == 0;
}

void count_wait(const std::string& cause) {
  if (auto report = on_wait.load(); report && kernel_depth == 0) report(cause.c_str());
}

struct InKernel {
  InKernel() {
    count_launch();
    ++kernel_depth;
  }
  ~InKernel() { --kernel_depth; }
};

// Memory

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    if (data) memset(data, 0xFF, bytes);  // Fresh memory reads as NaN.
    return {data, data, &free, kDevice};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
} allocator;

// Host memory that is remembered as pinned.
struct PinnedAllocator : Allocator {
  static inline std::mutex mutex;
  static inline std::set<const void*> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::lock_guard lock(mutex);
    blocks.insert(data);
    return {data, data, &release, at::kCPU};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard lock(mutex);
    return blocks.count(data);
  }
} pinned_allocator;

void reallocate(const c10::Storage& storage, size_t bytes) {
  auto fresh = allocator.allocate(bytes);
  if (storage.data()) memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device>, optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device>, optional<bool>) {
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, type);
}

const Tensor& resize(const Tensor& x, IntArrayRef size, optional<at::MemoryFormat>) {
  if (x.sizes() == size) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (x.numel() + x.storage_offset()) * x.itemsize();
  if (x.numel() && bytes > x.storage().nbytes()) reallocate(x.storage(), bytes);
  return x;
}

// A CPU tensor on the same memory.
Tensor host_alias(const Tensor& x) {
  if (x.is_cpu()) return x;
  if (!x.numel()) return at::detail::empty_cpu(x.sizes(), x.scalar_type());
  auto keep_alive = [storage = x.storage()](void*) {};
  auto options = x.options().device(at::kCPU);
  auto alias = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), keep_alive, options);
  alias._set_conj(x.is_conj());
  alias._set_neg(x.is_neg());
  return alias;
}

std::vector<Tensor> host_aliases(at::TensorList tensors) {
  std::vector<Tensor> aliases;
  for (const auto& x : tensors) aliases.push_back(host_alias(x));
  return aliases;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  count_launch();
  if (to.is_cpu()) {
    count_wait("copy to the host");  // now, or before its result can be read
  } else if (from.is_cpu() && !non_blocking) {
    count_wait("copy from the host");
  }
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  bool is_alias = to.data_ptr() == from.data_ptr() && to.strides() == from.strides();
  if (!is_alias) host_alias(to).copy_(host_alias(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  to.is_cpu() ? to.resize_(from.sizes()) : resize(to, from.sizes(), {});
  return copy(from, to, false);
}

// Random numbers. The default stream is the CPU's, so that values can be compared.

struct Generator : at::CPUGeneratorImpl {
  Generator() { device_ = kDevice; }
};

// For as long as it lives, a generator of the device passes for one of the CPU.
class GeneratorOnHost {
 public:
  explicit GeneratorOnHost(IValue& argument) : own_(argument.toGenerator()) {
    TORCH_CHECK(own_.device().type() == kType,
                "Expected a 'strict' device type for generator but found 'cpu'");
    twin_.set_state(own_.get_state());
    argument = twin_;
  }
  ~GeneratorOnHost() { own_.set_state(twin_.get_state()); }

 private:
  at::Generator own_, twin_ = at::detail::createCPUGenerator();
};

// CUDA's rules

// Beside the pointwise operators, these accept a 0-d CPU tensor.
const Names kTakeScalars{"where", "fill_", "masked_fill_", "index_fill_", "_index_put_impl_"};
// These accept indices on the CPU.
const Names kIndexing{"index", "_index_put_impl_"};
// The host reads a value, the size of the result, or a solver's status. Composite operators, such
// as `linalg.solve` or indexing with a mask, wait in one of these.
const Names kWaiting{
    "_local_scalar_dense", "equal",           "nonzero",          "masked_select",
    "_unique",             "_unique2",        "unique_dim",       "unique_consecutive",
    "bincount",            "histc",           "mode",             "repeat_interleave",
    "_linalg_eigh",        "linalg_eig",      "_linalg_eigvals",  "_linalg_svd",
    "linalg_lstsq",        "cholesky",        "cholesky_inverse", "linalg_matrix_exp"};

bool is_tensor(const IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool is_on_host(const IValue& value) {
  return is_tensor(value) && value.toTensor().is_cpu();
}

void check_device(const std::string& name, const IValue& value, bool takes_scalars) {
  if (!is_on_host(value)) return;
  const auto& x = value.toTensor();
  TORCH_CHECK(x.dim() == 0 && (takes_scalars || x.unsafeGetTensorImpl()->is_wrapped_number()),
              "Expected all tensors to be on the same device, but ", name, " got one on cpu");
}

void check_arguments(const std::string& name, bool is_pointwise, c10::ArrayRef<IValue> arguments) {
  bool takes_scalars = is_pointwise || kTakeScalars.count(name);
  for (const auto& argument : arguments) {
    if (!argument.isList()) {
      check_device(name, argument, takes_scalars);
      continue;
    }
    for (const auto& element : argument.toListRef()) {
      if (!kIndexing.count(name)) {
        check_device(name, element, takes_scalars);
      } else if (is_on_host(element) && name != "index") {  // `index` has copied them already.
        count_wait("index from the host");
      }
    }
  }
}

// `x[mask] = values` counts the mask's entries, and copies a value that is on the host.
bool assignment_waits(c10::ArrayRef<IValue> arguments) {
  for (const auto& index : arguments[1].toListRef()) {
    if (is_tensor(index) && index.toTensor().scalar_type() == at::kBool) {
      return arguments[2].toTensor().numel() != 1 || arguments[3].toBool();  // else a masked fill
    }
  }
  return is_on_host(arguments[2]);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto name = op.schema().name().substr(op.schema().name().find("::") + 2);
  const auto count = op.schema().arguments().size();
  const auto arguments = torch::jit::last(*stack, count);
  check_arguments(name, op.hasTag(at::Tag::pointwise), arguments);
  if (kWaiting.count(name) || (name == "_index_put_impl_" && assignment_waits(arguments))) {
    count_wait(name);
  }
  optional<GeneratorOnHost> generator;
  for (auto argument = stack->end() - count; argument != stack->end(); ++argument) {
    if (argument->isGenerator()) generator.emplace(*argument);
  }
  InKernel kernel;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// What PyTorch asks of a device

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { count_wait("synchronize"); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    reallocate(storage, bytes);
  }
};

const bool registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

REGISTER_ALLOCATOR(kType, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_to_cpu", host_aliases);  // how `cpu_fallback` gets its arguments
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", resize_and_copy);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("is_set_to", at::native::is_set_to);
}

// `host_alias` keeps these lazy bits. PyTorch would resolve them with a copy, and so recurse.
static void pass_copies_through(torch::Library& m) {
  for (auto name : {"_to_cpu", "_copy_from", "_copy_from_and_resize"}) {
    m.impl(name, torch::CppFunction::makeFallthrough());
  }
}
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { pass_copies_through(m); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { pass_copies_through(m); }

// For Python, through ctypes
extern "C" {
long strict_launches() { return launches; }
void strict_on_wait(void (*report)(const char*)) { on_wait = report; }
void strict_enter_kernel() { count_launch(), ++kernel_depth; }
void strict_leave_kernel() { --kernel_depth; }
}
