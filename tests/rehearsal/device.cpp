// A CUDA back end for the CPU build of torch. Each op runs its CPU kernel on views of the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

namespace {

using namespace c10;
using at::Tensor;

const Device kCard(kCUDA, 0), kHost(kCPU);

bool is_attached = false, waits_are_errors = false, is_logging = false;
std::atomic<int64_t> allocated_bytes = 0;
std::string launches;
std::mutex launches_mutex;

void log_launch(std::string_view name) {
  const std::lock_guard lock(launches_mutex);
  if (is_logging) launches.append(name).append("\n");
}

// The messages here start as torch's own do, so that one test serves this device and a card.
void wait_for_card(std::string_view name) {
  TORCH_CHECK(!waits_are_errors, "called a synchronizing CUDA operation: ", name);
}

// New memory reads as NaN or -1, which exposes any element that a kernel leaves unwritten. So do the margins
// around it, which expose a read or a write just outside.
class Allocation {
 public:
  explicit Allocation(size_t bytes)
      : bytes_(bytes), start_(static_cast<uint8_t*>(std::aligned_alloc(kMargin, extent()))) {
    TORCH_CHECK_WITH(OutOfMemoryError, start_, "CUDA out of memory");
    std::memset(start_, kPoison, extent());
    allocated_bytes += bytes_;
  }
  ~Allocation() { std::free(start_), allocated_bytes -= bytes_; }
  static void release(void* allocation) { delete static_cast<Allocation*>(allocation); }

  uint8_t* data() const { return start_ + kMargin; }
  bool is_overrun() const {
    const auto is_written = [](uint8_t byte) { return byte != kPoison; };
    return std::any_of(start_, data(), is_written) ||
           std::any_of(data() + bytes_, start_ + extent(), is_written);
  }

 private:
  static constexpr size_t kMargin = 512;  // Also the alignment that torch's CUDA allocator gives.
  static constexpr uint8_t kPoison = 0xff;
  size_t extent() const { return (bytes_ / kMargin + 3) * kMargin; }

  const size_t bytes_;
  uint8_t* const start_;
};

struct CardAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, kCard};
    auto* allocation = new Allocation(bytes);
    return {allocation->data(), allocation, Allocation::release, kCard};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} card_allocator;

// A generator that only ops on the card accept.
struct CardGenerator : GeneratorImpl {
  at::Generator on_host;

  explicit CardGenerator(at::Generator on_host)
      : GeneratorImpl(kCard, DispatchKeySet(DispatchKey::CUDA)), on_host(std::move(on_host)) {}
  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(seed); }
  uint64_t current_seed() const override { return on_host.current_seed(); }
  uint64_t seed() override { return on_host.seed(); }
  void set_offset(uint64_t offset) override { on_host.set_offset(offset); }
  uint64_t get_offset() const override { return on_host.get_offset(); }
  void set_state(const TensorImpl& state) override { on_host.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override { return new CardGenerator(on_host.clone()); }
};

// One device with one stream, whose work is always done.
struct CardGuard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return kCard; }
  Device getDevice() const override { return kCard; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kCard); }
  Stream getDefaultStream(Device) const override { return getStream(kCard); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kCard); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct CardHooks : at::CUDAHooksInterface {
  explicit CardHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return is_attached; }
  bool isAvailable() const override { return is_attached; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::make_generator<CardGenerator>(at::detail::createCPUGenerator());
  }
};

// The key for tensors of the same layout on a device.
DispatchKeySet key_on(Device device, DispatchKeySet keys) {
  const DispatchKeySet layouts({DispatchKey::Dense, DispatchKey::Sparse, DispatchKey::SparseCsr});
  const auto backend = device.is_cuda() ? BackendComponent::CUDABit : BackendComponent::CPUBit;
  return DispatchKeySet(
      toRuntimePerBackendFunctionalityKey((keys & layouts).highestFunctionalityKey(), backend));
}

Storage view_on(Device device, const Storage& storage) {
  const auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return Storage(Storage::use_byte_size_t(), storage.nbytes(),
                 DataPtr(storage.mutable_data(), new Storage(storage), release, device),
                 device.is_cuda() ? &card_allocator : GetCPUAllocator(), /*resizable=*/true);
}

// The same memory, as a tensor of the given device.
Tensor view_on(Device device, const Tensor& tensor) {
  const DispatchKeySet key = key_on(device, tensor.key_set());
  if (tensor.is_sparse()) {
    const auto& source = *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    auto view = make_intrusive<at::SparseTensorImpl>(key, tensor.dtype());
    view->raw_resize_(source.sparse_dim(), source.dense_dim(), tensor.sizes());
    view->set_indices_and_values_unsafe(view_on(device, source.indices()), view_on(device, source.values()));
    view->set_coalesced(source.coalesced());
    return Tensor(std::move(view));
  }
  if (tensor.layout() != kStrided) {
    const auto& source = *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
    auto view = make_intrusive<at::SparseCsrTensorImpl>(key, device, tensor.layout(), tensor.dtype());
    view->set_member_tensors(view_on(device, source.compressed_indices()),
                             view_on(device, source.plain_indices()), view_on(device, source.values()),
                             tensor.sizes());
    return Tensor(std::move(view));
  }
  const DispatchKeySet is_zero = tensor.key_set() & DispatchKeySet(DispatchKey::ZeroTensor);
  auto view = make_intrusive<TensorImpl>(view_on(device, tensor.storage()), key | is_zero, tensor.dtype());
  view->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view->_set_neg(tensor.is_neg());
  view->_set_conj(tensor.is_conj());
  return Tensor(std::move(view));
}

// Moves what a CPU kernel allocated into the card's memory.
Storage copy_to_card(const Storage& storage) {
  Storage copy(Storage::use_byte_size_t(), storage.nbytes(), &card_allocator, /*resizable=*/true);
  if (storage.nbytes()) std::memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
  return copy;
}

// A CPU kernel may have resized the view that it wrote to.
void follow_view(const Tensor& tensor, const Tensor& view) {
  TensorImpl& target = *tensor.unsafeGetTensorImpl();
  if (tensor.layout() != kStrided) return target.shallow_copy_from(view_on(kCard, view).getIntrusivePtr());
  if (view.storage().data() != tensor.storage().data())
    target.set_storage_keep_dtype(copy_to_card(view.storage()));
  if (view.sizes() != tensor.sizes() || view.strides() != tensor.strides())
    target.set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
}

// Replaces each tensor of an argument or result by change(tensor).
template <class Change>
void change_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      IValue item = list.get(i);
      change_tensors(item, change);
      list.set(i, item);
    }
    value = list;
  }
}

// A call of a torch op on the card.
class Call {
 public:
  Call(const OperatorHandle& op, Stack& stack)
      : schema_(op.schema()),
        name_(std::string_view(schema_.name()).substr(schema_.name().rfind(':') + 1)),
        stack_(stack),
        first_(stack.size() - schema_.arguments().size()) {}

  bool is_view() const {
    const AliasInfo* alias = schema_.returns().empty() ? nullptr : schema_.returns()[0].alias_info();
    return (alias && !alias->isWrite()) || name_ == "resize_" || name_ == "set_" || name_ == "is_set_to";
  }

  // Whether the host must wait for the card: for a value, for the size of a result, or for a copy.
  bool waits() const {
    static const std::set<std::string_view> kAlways{"_local_scalar_dense",
                                                    "equal",
                                                    "nonzero",
                                                    "masked_select",
                                                    "_unique",
                                                    "_unique2",
                                                    "unique_dim",
                                                    "unique_consecutive",
                                                    "bincount",
                                                    "_linalg_eigh",
                                                    "_linalg_svd",
                                                    "_coalesce"};
    if (name_ == "copy_") return is_transfer() && tensor(0).numel() && !argument(2).toBool();
    if (name_ == "repeat_interleave") return argument(1).isNone();
    if (!takes_indices()) return kAlways.contains(name_);
    const bool puts_host_number = name_ != "index" && tensor(2).is_cpu();
    for (const IValue& item : argument(1).toListRef()) {
      if (!item.isTensor() || !item.toTensor().defined()) continue;
      // One number put under a mask is a masked fill.
      if (item.toTensor().scalar_type() == kBool) return !puts_host_number || item.toTensor().is_cpu();
      if (item.toTensor().is_cpu()) return true;
    }
    return puts_host_number;
  }

  void move_arguments_to_host() {
    if (waits()) wait_for_card(name_);
    if (!is_view()) log_launch(schema_.name());
    for (size_t i = 0; i < schema_.arguments().size(); ++i) {
      const AliasInfo* alias = schema_.arguments()[i].alias_info();
      const bool is_written = alias && alias->isWrite();
      IValue& value = stack_[first_ + i];
      const bool is_list = value.isList();
      change_tensors(value, [&](const Tensor& given) {
        const bool is_number = given.dim() == 0 && !is_written && !is_list;
        const bool is_index = is_list && takes_indices();
        TORCH_CHECK(given.is_cuda() || name_ == "copy_" || is_number || is_index,
                    "Expected all tensors to be on the same device, but ", name_, " got ",
                    schema_.arguments()[i].name(), " on the CPU");
        Tensor view = given.is_cuda() ? view_on(kHost, given) : given;
        if (is_written) written_.emplace_back(given, view);
        return view;
      });
      if (value.isDevice()) value = kHost;
      if (value.isGenerator() && value.toGenerator().defined()) {
        const at::Generator generator = value.toGenerator();
        TORCH_CHECK(generator.device().is_cuda(),
                    "Expected a 'cuda' device type for generator but found 'cpu'");
        value = static_cast<CardGenerator*>(generator.unsafeGetGeneratorImpl())->on_host;
      }
    }
  }

  void move_results_to_card() {
    for (const auto& [given, view] : written_)
      if (given.is_cuda()) follow_view(given, view);
    for (size_t i = first_; i < stack_.size(); ++i) {
      change_tensors(stack_[i], [&](const Tensor& result) {
        for (const auto& [given, view] : written_)
          if (view.is_same(result)) return given;
        Tensor moved = view_on(kCard, result);
        if (result.layout() == kStrided && !is_view() && !result._is_zerotensor())
          moved.unsafeGetTensorImpl()->set_storage_keep_dtype(copy_to_card(result.storage()));
        return moved;
      });
    }
  }

 private:
  const IValue& argument(size_t index) const { return stack_[first_ + index]; }
  const Tensor& tensor(size_t index) const { return argument(index).toTensor(); }
  bool is_transfer() const { return tensor(0).is_cuda() != tensor(1).is_cuda(); }
  bool takes_indices() const { return name_ == "index" || name_ == "_index_put_impl_"; }

  const FunctionSchema& schema_;
  const std::string_view name_;
  Stack& stack_;
  const size_t first_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

void run_on_host(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const DispatchKeySet host_key = key_on(kHost, keys);
  Call call(op, *stack);
  // The kernel of a dense view reads no memory, and serves any device.
  if (call.is_view() && host_key.has(DispatchKey::CPU)) return op.redispatchBoxed(host_key, stack);
  const impl::ExcludeDispatchKeyGuard below(autograd_dispatch_keyset_with_ADInplaceOrView |
                                            autocast_dispatch_keyset);
  call.move_arguments_to_host();
  op.redispatchBoxed(host_key, stack);
  call.move_results_to_card();
}

torch::CppFunction host_kernel() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &card_allocator, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &card_allocator, DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(dtype));
}

// The card has a kernel for each op that the CPU has one for. A fallback would lose to the ops' defaults.
void add_kernels(torch::Library& library, DispatchKey host_key) {
  Dispatcher& dispatcher = Dispatcher::singleton();
  for (const OperatorName& name : dispatcher.getAllOpNames()) {
    const bool allocates = name.name == "aten::empty" || name.name == "aten::empty_strided";
    if (!name.name.starts_with("aten::") || (allocates && host_key == DispatchKey::CPU)) continue;
    if (dispatcher.findOp(name)->hasKernelForDispatchKey(host_key))
      library.impl(toString(name).c_str(), host_kernel());
  }
}

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &card_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);
namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, CardHooks)
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  add_kernels(library, DispatchKey::CPU);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", host_kernel());
}
TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) { add_kernels(library, DispatchKey::SparseCPU); }
TORCH_LIBRARY_IMPL(aten, SparseCsrCUDA, library) { add_kernels(library, DispatchKey::SparseCsrCPU); }

TORCH_LIBRARY(rehearsal, library) {
  library.def("view_on_host(Tensor tensor) -> Tensor",
              [](const Tensor& tensor) { return view_on(kHost, tensor); });
  library.def("is_overrun(Tensor tensor) -> bool", [](const Tensor& tensor) {
    const auto* allocation = tensor.storage().data_ptr().cast_context<Allocation>(Allocation::release);
    return allocation && allocation->is_overrun();
  });
}

// What device.py calls.
extern "C" {
void rehearsal_attach(int attached) { is_attached = attached; }
void rehearsal_forbid_waits(int forbidden) { waits_are_errors = forbidden; }
int64_t rehearsal_allocated_bytes() { return allocated_bytes; }
void rehearsal_start_log() { launches.clear(), is_logging = true; }
void rehearsal_log_launch(const char* name) { log_launch(name); }
const char* rehearsal_finish_log() {
  is_logging = false;
  return launches.c_str();
}
}
